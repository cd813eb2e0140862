// Every column of a row is read, or is plainly metadata, or stops the run with advice on what to do with it.
#pragma once

#include <string_view>
#include <vector>

#include "data/shapes/columns.h"

namespace graft::data {

struct RowUse {
  const Layout& layout;
  std::vector<const Field*> unread;     // The columns that have a value and were not used.
  std::vector<std::string_view> texts;  // Every text that was read from the row.
  bool ends_in_answer = true;
};

// Throws an UnreadPart if leaving those columns out would change what the row means.
void check_unread_columns(const RowUse& use, const Json& row, const IgnoredColumns& ignored);

// Throws an UnreadPart if the row has an unread "chosen" or "rejected". `use` is null if the row has no known shape.
void refuse_preferences(const Json& row, const RowUse* use, const IgnoredColumns& ignored);

}  // namespace graft::data
