#include "data/readers/table.h"

#include "base/spelling.h"
#include "data/names.h"

namespace graft::data {
namespace {

// Saving on Windows or an old Mac also changes the line ends inside cells.
std::string with_plain_line_ends(std::string cell) {
  if (cell.find('\r') == std::string::npos) return cell;
  std::string plain;
  for (size_t at = 0; at < cell.size(); ++at) {
    if (cell[at] != '\r' || cell[at + 1] != '\n') plain += cell[at] == '\r' ? '\n' : cell[at];
  }
  return plain;
}

// A data frame saves its index as a column with no name, which holds row numbers, dates or hashes.
bool is_index_value(std::string_view cell) {
  return cell.find_first_of("0123456789") != std::string_view::npos &&
         cell.find_first_not_of("0123456789abcdef-:. ") == std::string_view::npos;
}

// Sorting a file can move its header down among the rows. A title or a note differs from such rows: it has fewer cells,
// or an empty line separates it from the table.
bool has_rows_above(std::span<const TableLine> lines, const Header& header) {
  constexpr size_t kRowsSeen = 2;
  if (header.index < kRowsSeen || header.filled < 2) return false;
  const auto above = lines.subspan(header.index - kRowsSeen, kRowsSeen);
  const auto is_row = [&](const TableLine& line) {
    const std::string_view first = trimmed(line.cells[0]);
    return line.filled() == header.filled && !first.starts_with('#') && !first.ends_with(':');
  };
  return above[0].number + std::ssize(above) == lines[header.index].number && std::ranges::all_of(above, is_row);
}

}  // namespace

int64_t TableLine::filled() const {
  return std::ranges::count_if(cells, [](const std::string& cell) { return !trimmed(cell).empty(); });
}

Header find_header(std::span<const TableLine> lines, const WantsColumn& is_known) {
  Header likeliest;
  // A line that holds only a known name. It is the header, unless it is a title above a better one.
  std::optional<Header> lone;
  int64_t filled_above = 0;  // The most filled cells in a line since the last empty one.
  const auto names_column = [&](const std::string& cell) { return !trimmed(cell).empty() && is_known(trimmed(cell)); };
  for (size_t index = 0; index < lines.size(); ++index) {
    const TableLine& line = lines[index];
    const Header here{index, std::ranges::count_if(line.cells, names_column), line.filled()};
    if (index > 0 && line.number > lines[index - 1].number + 1) filled_above = 0;
    if (here.known > 1) return here;
    // A single known name could also be a data cell, below a header whose names are all unknown.
    if (here.known == 1 && here.filled > filled_above) {
      if (here.filled > 1 && (!lone || lone->index + 1 == index)) return here;
      if (!lone) lone = here;
    }
    if (line.cells[0].starts_with('#') && here.filled == 1) continue;
    filled_above = std::max(filled_above, here.filled);
    if (std::min<int64_t>(here.filled, 2) > likeliest.filled) likeliest = {index, 0, here.filled};
  }
  return lone.value_or(likeliest);
}

TableColumns::TableColumns(std::span<const TableLine> lines, const Header& header, const ReadOptions& options,
                           const FileBytes& file, std::string_view place)
    : skipping_advice_(options.has_skip_flag ? ", or leave the row out with " + spell("skip-bad-rows") : "") {
  for (const std::string& cell : lines[header.index].cells) {
    const std::string& name = names_.emplace_back(trimmed(cell));
    is_read_.push_back(!name.empty() && !options.ignores(name));
  }
  if (has_rows_above(lines, header)) {
    throw InputError(
        "{}: this is the header, but the lines above it look like rows; move it to the top, or if they are notes, put "
        "an empty line above it",
        place);
  }
  if (header.index > 0) file.inform("{}: taking this for the header, and leaving out what is above it", place);
}

bool TableColumns::is_filler(const TableLine& line) const {
  const auto name = [](const std::string& cell) { return trimmed(cell); };
  return line.filled() == 0 || (names_.size() > 1 && std::ranges::equal(line.cells, names_, {}, name));
}

Row TableColumns::row_of(TableLine line, std::string place, bool is_last) {
  check_unnamed_cells(line, place);
  line.cells.resize(names_.size());
  if (const std::optional<size_t> column = totals_.take(line.cells, is_last)) {
    throw BadRow("{}: is a row of totals, since its {:?} is the sum of the column {:?} above it; remove it{}", place,
                 line.cells[*column], names_[*column], skipping_advice_);
  }
  Json object = object_for(names_.size());
  for (size_t column = 0; column < names_.size(); ++column) {
    if (names_[column].empty()) continue;
    std::string& cell = line.cells[column];
    append_member(object, names_[column],
                  is_read_[column] && !cell.empty() ? Json(with_plain_line_ends(std::move(cell))) : Json());
  }
  return {std::move(object), std::move(place)};
}

void TableColumns::check_unnamed_cells(const TableLine& line, std::string_view place) const {
  bool is_leading = true;  // Whether no column so far has a name.
  for (size_t column = 0; column < line.cells.size(); ++column) {
    const bool has_name = column < names_.size() && !names_[column].empty();
    is_leading &= !has_name;
    const std::string_view cell = trimmed(line.cells[column]);
    if (has_name || cell.empty() || (is_leading && is_index_value(cell))) continue;
    throw BadRow(
        "{}: \"{:.40}\" is in column {}, which has no name; name the column, or put the text in the cell where it "
        "belongs (in quotes, if it holds a CSV file's separator){}",
        place, cell, column + 1, skipping_advice_);
  }
}

}  // namespace graft::data
