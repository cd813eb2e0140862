// A model family as llama.cpp knows it. It has a graph for each, and reads only some settings from the file.
#pragma once

#include "formats/gguf.h"
#include "model/config.h"

namespace graft::exporting::gguf {

// A tensor that divides RoPE's unscaled frequencies.
struct RopeTable {
  std::string name;
  bool for_long_rows = false;
};

struct Architecture {
  std::string name;
  bool rotates_adjacent_pairs = false;  // Its RoPE pairs a head's values 2i and 2i + 1, not i and i + size / 2.
  double query_scale = 1;               // Multiplies Q, so that llama.cpp's fixed attention scale gives the model's.
  std::vector<RopeTable> rope_tables;
  formats::GgufMetadata metadata;
  std::vector<std::string> warnings;
};

// Throws an InputError that names any setting with which llama.cpp would compute another result.
Architecture describe(const model::Config& config);

}  // namespace graft::exporting::gguf
