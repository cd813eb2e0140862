// Decodes the text that a workbook stores for a cell.
#pragma once

#include <string>
#include <string_view>

namespace graft::data {

// Workbooks write a character that XML can't hold as _x000D_.
std::string without_cell_escapes(std::string_view stored);

}  // namespace graft::data
