// The metadata that makes llama.cpp start a prompt and end a reply with the same tokens as in training.
#pragma once

#include <optional>

#include "formats/gguf.h"
#include "text/tokenizer/tokenizer.h"

namespace graft::exporting::gguf {

struct Prompts {
  formats::GgufMetadata switches;  // Token ids and flags, which llama.cpp's --override-kv can also set.
  std::optional<std::string> chat_template, tool_template;
  std::string sample;                   // A short chat as the template renders it. Empty without one.
  bool spaces_differ_in_chats = false;  // The tokenizer's mark follows only some of a chat's special tokens.
  std::vector<std::string> warnings;
};

// The tokenizer's EOS and the template's end of turn are stops, whether listed or not.
Prompts read_prompts(const fs::path& folder, const text::Tokenizer& tokenizer, std::span<const int32_t> stops = {});

}  // namespace graft::exporting::gguf
