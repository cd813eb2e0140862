// Joining a chat's sequences into one example, and fitting an example to a length.
#pragma once

#include <optional>
#include <vector>

#include "data/example.h"

namespace graft::data {

// `sequences` are in the order of their answers. If one is a prefix of a later one, its labels are merged into that.
Example join_sequences(std::vector<Example> sequences);

// Returns one of a row's answers as a row of its own. It is empty if the row has no such answer.
Example answer_of(const Example& example, int32_t answer);

// Returns the example with each of its sequences truncated to `length` tokens.
Example cut_to(const Example& example, int64_t length);

// Splits plain text into pieces of at most `length` tokens, in which every token is trained once. Each piece opens with
// `bos` if that is given, and otherwise with the last token of the piece before.
std::vector<Example> split_text(const Example& text, int64_t length, std::optional<int32_t> bos);

// These hash the tokens before an example's first or last answer. Plain text has no prompt, so all of it is hashed.
uint64_t first_prompt_checksum(const Example& example);
uint64_t last_prompt_checksum(const Example& example);

}  // namespace graft::data
