// The files that may hold a model's vocabulary. All are converted to a tokenizer.json.
#pragma once

#include <optional>

#include "text/tokenizer/files/config.h"
#include "text/tokenizer/node.h"

namespace graft::text {

// Returns the first that exists of tokenizer.json, vocab.json (with merges.txt), tokenizer.model and
// original/tokenizer.model.
std::optional<fs::path> find_vocabulary_file(const fs::path& folder);

struct TokenizerSource {
  fs::path folder;
  TokenizerConfig config;
  Node root;
  bool is_converted;  // A converted `root` lacks the configuration's added tokens and a post-processor.
};

TokenizerSource read_tokenizer_source(const fs::path& folder);

}  // namespace graft::text
