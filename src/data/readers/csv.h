// Splits CSV text into lines of cells, as RFC 4180 has it, with any separator and any line end.
// Arrow's CSV parser is not used because it numbers rows and not lines, and reports no misplaced quote: it drops the
// quotes of `"Hello" she said`, and merges the rows after an unclosed quote into one cell.
#pragma once

#include <optional>
#include <string_view>

#include "data/readers/table.h"

namespace graft::data {

struct CsvDialect {
  char separator = ',';  // '\n' for a table of one column.
  bool quotes = true;    // Otherwise a quote is text like any other.
  bool padded = false;   // A space follows each separator.
};

struct CsvLine : TableLine {
  enum class Fault { kNone, kTextAfterQuote, kUnclosedQuote };

  Fault fault = Fault::kNone;  // Any fault is in the last cell. Scanning resumes at the line after `number`.
  bool has_padding = false;
  bool lacks_padding = false;  // Some cell that is neither empty nor quoted has no space before it.
};

class CsvScanner {
 public:
  CsvScanner(std::string_view text, CsvDialect dialect) : dialect(dialect), rest_(text) {}

  std::optional<CsvLine> next();
  std::string_view rest() const { return rest_; }

  CsvDialect dialect;

 private:
  std::string_view take_bare();
  bool take_quoted(std::string& cell);

  std::string_view rest_;
  int64_t line_ = 1;
};

// Takes a line and its LF, CRLF or CR from the front of `text`, and returns the line without its ending.
std::string_view take_line(std::string_view& text);

}  // namespace graft::data
