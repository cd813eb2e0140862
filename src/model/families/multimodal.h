// A multimodal checkpoint trains as its text tower. The other towers are carried along unchanged.
#pragma once

#include "model/families/common.h"

namespace graft::model::families {

// The prefixes of a checkpoint's tensors, as its makers publish it.
struct TowerLayout {
  std::string text;  // Such as "language_model.model.".
  std::string head;
  std::vector<std::string> towers;  // transformers loads each under "model.", if it isn't there already.
};

// The text tower's settings: text_config, with the outer file's say on whether the head is tied.
Settings text_settings(const Settings& settings, bool usually_tied);

// Renames a text model's modules to their places in a multimodal checkpoint.
void nest_text_tower(Config& config, const TowerLayout& layout);

// Qwen's RoPE has an axis each for time, height and width. On text they are all the token's position, which makes it
// plain RoPE. llama.cpp needs to know how many frequencies each axis has.
std::vector<int32_t> rope_axes(const Settings& text, const std::vector<int32_t>& usual);

}  // namespace graft::model::families
