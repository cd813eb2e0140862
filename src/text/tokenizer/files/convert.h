// Converts other vocabulary files to the text of an equivalent tokenizer.json.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/files/config.h"

namespace graft::text {

std::string convert_vocab_and_merges(const fs::path& folder, const TokenizerConfig& config);

// tokenizer.model has two formats. Each converter suggests its special tokens to `config`. Errors don't name the file.
bool is_tiktoken(std::string_view bytes);
std::string convert_tiktoken(std::string_view bytes, TokenizerConfig& config);
std::string convert_sentencepiece(std::string_view bytes, TokenizerConfig& config);

// The rest of this file is shared by the converters.

// A tokenizer.model lists no merges: any two tokens merge if together they spell a third, the lowest rank first.
struct RankedToken {
  std::string text;
  std::optional<double> rank;  // This is empty for a token that takes no part in merges.
};

// `description` is a tokenizer.json without the model's vocabulary and merges. The first takes those as JSON text. In
// the second, a token's id is its index.
std::string with_vocabulary(Json description, std::string_view vocab, std::string_view merges);
std::string with_ranked_tokens(Json description, const std::vector<RankedToken>& tokens);

// Describes a byte-level tokenizer that splits words by `pattern`, or by GPT-2's pattern if that is empty.
Json byte_level_description(std::string_view pattern, bool add_prefix_space);

// Describes how SentencePiece escapes spaces. Its dummy prefix goes before any text, also after an added token.
Json sentencepiece_description(bool has_prefix);

// Returns the token's entry in tokenizer.json's "added_tokens".
Json describe(const AddedToken& token);

}  // namespace graft::text
