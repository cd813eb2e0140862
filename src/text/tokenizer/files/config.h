// What transformers' AutoTokenizer reads beside the vocabulary: tokenizer_config.json and its older companions.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/tokenizer/added_tokens.h"

namespace graft::text {

struct NamedToken {
  std::string role;  // "eos_token"; empty for an extra special token.
  AddedToken token;
  bool is_default = false;  // The tokenizer's class or vocabulary supplies it, not the configuration.
};

struct TokenizerConfig {
  // Makes `content` the default for a role that the configuration says nothing about.
  void suggest(const std::string& role, const std::string& content);

  Json entries;                          // tokenizer_config.json, with special_tokens_map.json if that counts.
  std::string family;                    // The class without its suffix: "GPT2" for GPT2TokenizerFast. May be empty.
  std::vector<AddedToken> added_tokens;  // In order of id.
  bool overrides_added_tokens = false;   // Whether their options win over those in tokenizer.json.
  std::vector<NamedToken> named_tokens;  // In the order in which new ones are numbered.
  bool fix_mistral_regex = false;
  // These count only where there is no tokenizer.json.
  std::optional<bool> add_bos_token;
  std::optional<bool> add_eos_token;
  std::optional<bool> add_prefix_space;
  std::optional<bool> legacy;
};

TokenizerConfig read_tokenizer_config(const fs::path& folder);

}  // namespace graft::text
