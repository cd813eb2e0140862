// Saves a tokenizer as tokenizer.json and tokenizer_config.json, which then depend on no tokenizer class or other file.
#pragma once

#include <string>
#include <vector>

#include "base/json.h"

namespace graft::text {

struct SavedTokenizer {
  std::string tokenizer_json;
  Json config;  // tokenizer_config.json
};

// Returns the folder's tokenizer, changed so that each of `tokens` is one token, each of `special_tokens` is a special
// token, and `pad_token`, unless it is empty, is the pad token.
SavedTokenizer save_tokenizer(const fs::path& folder, const std::vector<std::string>& tokens,
                              const std::string& pad_token, const std::vector<std::string>& special_tokens = {});

}  // namespace graft::text
