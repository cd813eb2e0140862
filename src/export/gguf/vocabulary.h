// A tokenizer and its chat template as GGUF metadata.
#pragma once

#include "formats/gguf.h"

namespace graft::exporting::gguf {

struct Vocabulary {
  formats::GgufMetadata metadata;
  std::vector<std::string> warnings;
};

// The result has exactly `rows` tokens, since llama.cpp sizes the embedding by them. The folder may have no tokenizer.
Vocabulary read_vocabulary(const fs::path& folder, int64_t rows, std::span<const int32_t> stops);

}  // namespace graft::exporting::gguf
