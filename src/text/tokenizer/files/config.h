// The files that transformers' AutoTokenizer reads besides the vocabulary: tokenizer_config.json, and the older
// special_tokens_map.json and added_tokens.json.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/tokenizer/added_tokens.h"

namespace graft::text {

struct NamedToken {
  std::string role;  // A key such as "eos_token", or empty for an extra special token.
  AddedToken token;
  bool is_default = false;  // The tokenizer's class or vocabulary supplies it, not the configuration.
};

struct TokenizerConfig {
  // Makes `content` the default for a role that the configuration says nothing about.
  void suggest(const std::string& role, const std::string& content);

  Json entries;                          // tokenizer_config.json, merged with special_tokens_map.json if that applies.
  std::string family;                    // The class without its suffix: "GPT2" for GPT2TokenizerFast, or empty.
  std::vector<AddedToken> added_tokens;  // These are sorted by id.
  bool overrides_added_tokens = false;   // Whether their options win over those in tokenizer.json.
  std::vector<NamedToken> named_tokens;  // These are in the order in which new tokens get ids.
  bool fix_mistral_regex = false;
  // These apply only where there is no tokenizer.json.
  std::optional<bool> add_bos_token;
  std::optional<bool> add_eos_token;
  std::optional<bool> add_prefix_space;
  std::optional<bool> legacy;
};

TokenizerConfig read_tokenizer_config(const fs::path& folder);

}  // namespace graft::text
