// What a row says, before any model reads it.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "data/columns.h"
#include "data/dialects.h"
#include "data/example.h"

namespace graft::data {

// A chat or a pair, plain text, or token ids.
using Record = std::variant<Conversation, std::string, Example>;

// Doubts about a row that don't stop it from being trained. The loader shows each wording once.
using Warnings = std::vector<std::string>;

Record read_record(const Json& row, const Layout& layout, const Columns& columns, Warnings& warnings);

}  // namespace graft::data
