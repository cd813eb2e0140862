// What transformers' AutoTokenizer reads beside the vocabulary: tokenizer_config.json and its older companions.
#pragma once

#include <string>
#include <vector>

#include "base/files.h"
#include "text/tokenizer/added_tokens.h"

namespace graft::text {

struct NamedToken {
  std::string role;  // "eos_token"; empty for an extra special token.
  AddedToken token;
  bool is_default = false;  // The tokenizer's class supplies it, not the files.
};

struct TokenizerConfig {
  std::string family;                    // The class without its suffix: "GPT2" for GPT2TokenizerFast. May be empty.
  std::vector<AddedToken> added_tokens;  // In order of id.
  bool overrides_added_tokens = false;   // Whether their options win over those in tokenizer.json.
  std::vector<NamedToken> named_tokens;  // In the order in which new ones are numbered.
  // These three count only where there is no tokenizer.json.
  bool add_bos_token = false;
  bool add_eos_token = false;
  bool add_prefix_space = false;
};

TokenizerConfig read_tokenizer_config(const fs::path& folder);

// The tokenizer.json that a folder's vocab.json and merges.txt stand for.
std::string convert_vocab_and_merges(const fs::path& folder, const TokenizerConfig& config);

}  // namespace graft::text
