#include "data/readers/csv.h"

#include <algorithm>

#include "data/names.h"

namespace graft::data {
namespace {

bool ends_cell(char letter, char separator) { return letter == separator || letter == '\n' || letter == '\r'; }

std::string_view take_until(std::string_view& text, char separator) {
  const auto ends = [&](char letter) { return ends_cell(letter, separator); };
  const std::string_view taken(text.begin(), std::ranges::find_if(text, ends));
  text.remove_prefix(taken.size());
  return taken;
}

int64_t line_ends_in(std::string_view text) {
  int64_t count = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '\n' || (text[at] == '\r' && !text.substr(at).starts_with("\r\n"))) ++count;
  }
  return count;
}

}  // namespace

std::string_view take_line(std::string_view& text) {
  const std::string_view line = take_until(text, '\n');
  text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<size_t>(text.size(), 1));
  return line;
}

std::optional<CsvLine> CsvScanner::next() {
  rest_ = without_bom(rest_);  // Concatenated files may have a BOM on any line.
  if (rest_.empty()) return std::nullopt;
  const std::string_view start = rest_;
  CsvLine line;
  line.number = line_;
  while (true) {
    std::string& cell = line.cells.emplace_back();
    if (!dialect.quotes || !rest_.starts_with('"')) {
      cell = take_bare();
    } else if (!take_quoted(cell)) {
      line.fault = CsvLine::Fault::kUnclosedQuote;
    } else if (!trimmed(take_bare()).empty()) {
      line.fault = CsvLine::Fault::kTextAfterQuote;
    }
    if (line.fault != CsvLine::Fault::kNone) {
      rest_ = start;  // A stray quote may have run on into good lines.
      break;
    }
    if (dialect.separator == '\n' || !rest_.starts_with(dialect.separator)) break;
    rest_.remove_prefix(1);
    if (rest_.starts_with(' ')) {
      line.has_padding = true;
      if (dialect.padded) rest_.remove_prefix(1);
    } else if (!rest_.empty() && !ends_cell(rest_[0], dialect.separator) && rest_[0] != '"') {
      line.lacks_padding = true;
    }
  }
  take_line(rest_);
  line_ += line_ends_in(start.substr(0, start.size() - rest_.size()));
  return line;
}

std::string_view CsvScanner::take_bare() { return take_until(rest_, dialect.separator); }

bool CsvScanner::take_quoted(std::string& cell) {
  while (true) {
    const size_t close = rest_.find('"', 1);
    if (close == std::string_view::npos) return false;
    cell += rest_.substr(1, close - 1);
    rest_.remove_prefix(close + 1);
    if (!rest_.starts_with('"')) return true;
    cell += '"';
  }
}

}  // namespace graft::data
