// The cells of an xlsx workbook (ECMA-376), with their formats.
// FreeXL is not used because it gives no cell's number format, so 15% reads as 0.15 and 00501 as 501, and because it
// reads inline strings as empty cells.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "data/readers/xlsx/cell_format.h"
#include "data/readers/xlsx/zipped_xml.h"

namespace graft::data {

struct SheetCell {
  enum class Kind { kText, kNumber, kError, kUncalculated };

  std::string_view text;  // The stored value, before formatting. The workbook owns it.
  int32_t column = 0;     // Columns count from 0.
  Kind kind = Kind::kText;
  const CellFormat* format = nullptr;  // The workbook owns it. It is null if the text is shown as it is.
  double number = 0;
};

// A sheet's non-empty cells, by row number, counting from 1. A merged cell appears in each of its rows.
using SheetCells = std::map<int64_t, std::vector<SheetCell>>;

class Workbook {
 public:
  struct Sheet {
    std::string name;
    std::string part;
  };

  explicit Workbook(const FileBytes& file);

  const std::vector<Sheet>& visible_sheets() const { return sheets_; }
  SheetCells read(const Sheet& sheet);

 private:
  class SheetParser;

  void read_shared_strings(const std::string& part);
  void read_styles(const std::string& part);

  ZippedXml archive_;
  std::vector<Sheet> sheets_;
  bool from_1904_ = false;
  const CellFormat general_{"General", /*from_1904=*/false};
  std::map<int64_t, CellFormat> formats_;  // The key is the format's id.
  std::vector<const CellFormat*> styles_;
  std::deque<std::string> shared_strings_;
  std::deque<std::string> other_strings_;
};

}  // namespace graft::data
