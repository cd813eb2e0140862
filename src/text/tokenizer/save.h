// A tokenizer written out in full: two files that leave nothing to a tokenizer class or to older companions.
#pragma once

#include <string>
#include <vector>

#include "base/json.h"

namespace graft::text {

struct SavedTokenizer {
  std::string tokenizer_json;
  Json config;  // tokenizer_config.json
};

// The folder's tokenizer, in which each of `tokens` is one token, and `pad_token`, unless empty, pads.
SavedTokenizer save_tokenizer(const fs::path& folder, const std::vector<std::string>& tokens,
                              const std::string& pad_token);

}  // namespace graft::text
