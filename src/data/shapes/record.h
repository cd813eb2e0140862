// A row's content, in a form that doesn't depend on the model or its tokenizer.
#pragma once

#include <string>
#include <variant>

#include "data/example.h"
#include "data/shapes/columns.h"
#include "data/shapes/dialects.h"

namespace graft::data {

// A chat or a pair, plain text, or token ids.
using Record = std::variant<Conversation, std::string, Example>;

// `row` has been prepared by `columns`. Throws an UnreadPart if some of it would be lost. That isn't checked for a
// prompt, whose other columns are kept beside its prediction or given to its rewards.
Record read_record(const Json& row, const Layout& layout, const Columns& columns, Wanted wanted = Wanted::kAnswer);

// Whether the value is a chat's turn, or a list of them.
bool holds_turns(const Json& value);

// Reads a list of token ids or of marks, which a table may hold as text.
std::vector<int32_t> integers_of(const Field& field);

}  // namespace graft::data
