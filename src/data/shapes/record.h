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

// `row` has been prepared by `columns`. Throws an UnreadPart if some of it would be lost.
Record read_record(const Json& row, const Layout& layout, const Columns& columns);

}  // namespace graft::data
