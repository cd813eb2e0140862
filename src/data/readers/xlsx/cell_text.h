// The text of a workbook's cell, from what is stored for it.
#pragma once

#include <string>
#include <string_view>

namespace graft::data {

// Workbooks write a character that XML can't hold as _x000D_.
std::string without_cell_escapes(std::string_view stored);

}  // namespace graft::data
