// What CSV and xlsx share: finding the header among a table's lines, and naming the cells below it.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "data/readers/file_bytes.h"
#include "data/readers/rows.h"
#include "data/readers/totals.h"

namespace graft::data {

// One row of a table, with its line or row number in the file.
struct TableLine {
  int64_t number = 0;
  std::vector<std::string> cells;

  int64_t filled() const;  // Counts the cells that aren't blank.
};

struct Header {
  static constexpr size_t kSearchedLines = 50;  // Empty lines don't count.

  size_t index = 0;
  int64_t known = 0;  // The number of cells that name a known column.
  int64_t filled = 0;
};

// Finds the header among the first non-empty lines. If none names a known column, it is the first with several cells.
Header find_header(std::span<const TableLine> lines, const WantsColumn& is_known);

class TableColumns {
 public:
  // `place` is the header's file and line, for messages.
  TableColumns(std::span<const TableLine> lines, const Header& header, const ReadOptions& options,
               const FileBytes& file, std::string_view place);

  const std::vector<std::string>& names() const { return names_; }
  // Whether the column has a name and isn't ignored.
  bool is_read(size_t column) const { return column < is_read_.size() && is_read_[column]; }
  // Whether the line is empty, or repeats the header, as it does in concatenated files.
  bool is_filler(const TableLine& line) const;
  // Takes the lines in order. Cells are text, and an empty one is null. Text under a column that has no name, or a row
  // of totals, is a BadRow.
  Row row_of(TableLine line, std::string place, bool is_last);

 private:
  void check_unnamed_cells(const TableLine& line, std::string_view place) const;

  std::vector<std::string> names_;
  std::vector<bool> is_read_;
  std::string skipping_advice_;
  TotalsFinder totals_;
};

}  // namespace graft::data
