// Chooses a workbook's sheet, and reads its rows.
#include <ranges>

#include "data/readers/formats.h"
#include "data/readers/table.h"
#include "data/readers/unusable.h"
#include "data/readers/xlsx/workbook.h"

namespace graft::data {
namespace {

// Returns the text that the sheet shows for the cell, if that is known.
std::optional<std::string> shown_text(const SheetCell& cell) {
  if (cell.kind == SheetCell::Kind::kNumber) return cell.format->show_number(cell.number);
  if (cell.kind != SheetCell::Kind::kText) return std::nullopt;
  return cell.format != nullptr ? cell.format->show_text(cell.text) : std::string(cell.text);
}

// Explains why shown_text returned nothing.
std::string unusable_cell_cause(const SheetCell& cell) {
  if (cell.kind == SheetCell::Kind::kError) {
    return fmt::format("holds the error {:?}; correct or remove the row", cell.text);
  }
  if (cell.kind == SheetCell::Kind::kUncalculated) {
    return "is a formula with no stored result; open the file in a spreadsheet and save it";
  }
  if (cell.format->is_regional()) {
    return "is a date that each computer shows in its own way; give the cells a format such as yyyy-mm-dd, or save the "
           "sheet as CSV";
  }
  return fmt::format(
      "is {}, which can't be shown in its format {:?}; choose a plainer format, or save the sheet as CSV", cell.text,
      cell.format->code());
}

// A cell that has no shown text gives what is stored for it, and is added to `unusable_cells` if that is given.
TableLine line_of(const SheetCells::value_type& row, std::vector<const SheetCell*>* unusable_cells = nullptr) {
  TableLine line{row.first, {""}};
  for (const SheetCell& cell : row.second) {
    const size_t column = cell.column;
    std::optional<std::string> shown = shown_text(cell);
    if (!shown && unusable_cells != nullptr) unusable_cells->push_back(&cell);
    line.cells.resize(std::max(line.cells.size(), column + 1));
    line.cells[column] = std::move(shown).value_or(std::string(cell.text));
  }
  return line;
}

struct SheetTable {
  std::string name;
  SheetCells cells;
  std::vector<TableLine> first_lines;
  Header header;

  // Two known columns outrank one, which a sheet of notes may have by chance. Any table outranks an empty sheet.
  int64_t merit() const { return header.filled == 0 ? -1 : std::min<int64_t>(header.known, 2); }
};

class XlsxRows : public RowReader {
 public:
  XlsxRows(FileBytes file, const ReadOptions& options) : file_(std::move(file)), book_(file_) {
    choose_sheet(options.is_known);
    next_ = table_.cells.end();
    if (table_.merit() < 0) return;
    const int64_t header_row = table_.first_lines[table_.header.index].number;
    columns_.emplace(table_.first_lines, table_.header, options, file_, place_of(header_row));
    next_ = table_.cells.upper_bound(header_row);
  }

  std::optional<Row> next() override {
    while (next_ != table_.cells.end()) {
      const auto& row = *next_++;
      std::vector<const SheetCell*> unusable_cells;
      TableLine line = line_of(row, &unusable_cells);
      if (columns_->is_filler(line)) continue;
      Row result = columns_->row_of(std::move(line), place_of(row.first), /*is_last=*/next_ == table_.cells.end());
      for (const SheetCell* cell : unusable_cells) {
        if (!columns_->is_read(cell->column)) continue;
        result.columns[columns_->names()[cell->column]] = unusable(unusable_cell_cause(*cell));
      }
      return result;
    }
    return std::nullopt;
  }

 private:
  void choose_sheet(const WantsColumn& is_known) {
    std::optional<std::string> rival;
    for (const Workbook::Sheet& sheet : book_.visible_sheets()) {
      SheetTable table{sheet.name, book_.read(sheet)};
      for (const auto& row : table.cells | std::views::take(Header::kSearchedLines)) {
        table.first_lines.push_back(line_of(row));
      }
      table.header = find_header(table.first_lines, is_known);
      if (table.merit() > table_.merit()) {
        table_ = std::move(table);
        rival.reset();
      } else if (table.merit() == table_.merit() && table.merit() > 0) {
        rival = sheet.name;
      }
    }
    if (rival) {
      throw InputError("{}: sheets {:?} and {:?} both hold data; hide one, or save each as a file of its own",
                       file_.name(), table_.name, *rival);
    }
    if (book_.visible_sheets().size() > 1) file_.inform("{}: reading only the sheet {:?}", file_.name(), table_.name);
  }

  std::string place_of(int64_t row) const {
    return fmt::format("{} (sheet {:?}, row {})", file_.name(), table_.name, row);
  }

  FileBytes file_;
  Workbook book_;
  SheetTable table_;
  std::optional<TableColumns> columns_;
  SheetCells::const_iterator next_;
};

}  // namespace

std::unique_ptr<RowReader> open_xlsx_rows(FileBytes file, const ReadOptions& options) {
  return std::make_unique<XlsxRows>(std::move(file), options);
}

}  // namespace graft::data
