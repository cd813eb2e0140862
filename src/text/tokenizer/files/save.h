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

// The folder's tokenizer, in which each of `tokens` is one token, each of `special_tokens` is a special one, and
// `pad_token`, unless empty, pads.
SavedTokenizer save_tokenizer(const fs::path& folder, const std::vector<std::string>& tokens,
                              const std::string& pad_token, const std::vector<std::string>& special_tokens = {});

}  // namespace graft::text
