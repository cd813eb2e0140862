// Other vocabulary files, as the text of the tokenizer.json that they stand for.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/files/config.h"

namespace graft::text {

std::string convert_vocab_and_merges(const fs::path& folder, const TokenizerConfig& config);

// The two kinds of tokenizer.model. Each suggests its special tokens to `config`. Errors don't name the file.
bool is_tiktoken(std::string_view bytes);
std::string convert_tiktoken(std::string_view bytes, TokenizerConfig& config);
std::string convert_sentencepiece(std::string_view bytes, TokenizerConfig& config);

// What the converters share.

// These files list no merges: any two tokens merge if together they spell a third, the lowest rank first.
struct RankedToken {
  std::string text;
  std::optional<double> rank;  // Empty for a token that takes no part in merges.
};

// `description` holds all but the model's vocabulary and merges. A token's id is its index.
std::string with_ranked_tokens(Json description, const std::vector<RankedToken>& tokens);

// Splits words by `pattern`, or by GPT-2's if it is empty.
Json byte_level_description(std::string_view pattern, bool add_prefix_space);

// An entry of "added_tokens".
Json describe(const AddedToken& token);

}  // namespace graft::text
