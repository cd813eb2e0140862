// Detects a CSV file's dialect, and reads its rows.
#include <tuple>

#include "data/names.h"
#include "data/readers/csv.h"
#include "data/readers/formats.h"

namespace graft::data {
namespace {

// The first lines of a file, split by one candidate separator.
struct CsvSample {
  char separator;
  std::vector<TableLine> lines;
  int64_t last_unpadded = 0;  // The number of the last line that lacks padding.
  Header header;

  CsvSample(std::string_view text, char separator, bool has_hint, const WantsColumn& is_known) : separator(separator) {
    CsvScanner scanner(text, {.separator = separator, .padded = true});
    if (has_hint) scanner.next();
    for (size_t read = 0; read < Header::kSearchedLines;) {
      std::optional<CsvLine> line = scanner.next();
      if (!line) break;
      const bool is_sound = line->fault == CsvLine::Fault::kNone;
      if (is_sound && line->filled() == 0) continue;
      ++read;
      if (!is_sound) continue;
      if (line->lacks_padding) last_unpadded = line->number;
      lines.push_back(std::move(*line));
    }
    header = find_header(lines, is_known);
  }

  const TableLine& header_line() const { return lines[header.index]; }
};

// The separator is the one that makes the best header, unless Excel's `sep=;` line names it.
CsvSample sample_csv(std::string_view text, const WantsColumn& is_known) {
  std::string_view rest = without_bom(text);
  std::string_view hint = take_line(rest);
  if (hint.starts_with('"') && hint.ends_with('"')) hint = hint.substr(1, hint.size() - 2);
  if (hint.size() == 5 && same_name(hint.substr(0, 4), "sep=")) return {text, hint[4], /*has_hint=*/true, is_known};

  const auto merit = [](const CsvSample& sample) {
    const Header& header = sample.header;
    return std::tuple(header.known, header.filled > 1, -static_cast<int64_t>(header.index), header.filled);
  };
  CsvSample best(text, '\n', /*has_hint=*/false, is_known);
  for (const char separator : {',', '\t', ';', '|'}) {
    CsvSample sample(text, separator, /*has_hint=*/false, is_known);
    if (sample.lines.empty() || sample.header_line().cells.size() < 2) continue;
    if (best.lines.empty() || merit(sample) > merit(best)) best = std::move(sample);
  }
  return best;
}

class CsvRows : public RowReader {
 public:
  CsvRows(FileBytes file, const ReadOptions& options) : file_(std::move(file)), scanner_(file_.bytes(), {}) {
    const CsvSample sample = sample_csv(file_.bytes(), options.is_known);
    if (sample.lines.empty()) {
      throw InputError("{}: has no header; its first line must name the columns", file_.name());
    }
    const TableLine& header = sample.header_line();
    columns_.emplace(sample.lines, sample.header, options, file_, place_of(header));
    scanner_.dialect = {.separator = sample.separator, .padded = true};
    std::optional<CsvLine> line = scanner_.next();
    while (line->number < header.number) line = scanner_.next();
    scanner_.dialect.padded = line->has_padding && sample.last_unpadded < header.number;

    const std::vector<std::string>& names = columns_->names();
    for (size_t column = 0; column < names.size(); ++column) {
      if (!names[column].empty()) fewest_cells_ = column + 1;
    }
    // Some programs end each row with a separator, but not the header.
    const auto rows = std::span(sample.lines).subspan(sample.header.index + 1);
    const auto ends_with_separator = [&](const TableLine& line) { return line.cells.size() == names.size() + 1; };
    most_cells_ = names.size() + (std::ranges::all_of(rows, ends_with_separator) ? 1 : 0);
    if (sample.separator == '\t' && !without_bom(file_.bytes()).starts_with('"')) decide_on_quotes();
  }

  std::optional<Row> next() override {
    while (std::optional<CsvLine> line = scan(scanner_)) {
      if (line->fault == CsvLine::Fault::kNone && columns_->is_filler(*line)) continue;
      check(*line);
      std::string place = place_of(*line);
      const bool is_last = scanner_.rest().find_first_not_of(",;|\" \t\r\n") == std::string_view::npos;
      return columns_->row_of(std::move(*line), std::move(place), is_last);
    }
    return std::nullopt;
  }

 private:
  std::string place_of(const TableLine& line) const { return fmt::format("{}:{}", file_.name(), line.number); }

  std::optional<CsvLine> scan(CsvScanner& scanner) {
    file_.reached(scanner.rest());
    return scanner.next();
  }

  // Spreadsheets quote cells in TSV, and many scripts don't. Quotes are read as plain text only if the file is
  // malformed as quoted TSV, and every line has the right number of cells without quoting.
  void decide_on_quotes() {
    std::optional<CsvLine> stray;
    for (CsvScanner quoted = scanner_; (stray = scan(quoted)) && stray->fault == CsvLine::Fault::kNone;) continue;
    if (!stray) return;
    CsvScanner literal = scanner_;
    literal.dialect.quotes = false;
    while (const std::optional<CsvLine> line = scan(literal)) {
      if (line->filled() > 0 && line->cells.size() != most_cells_) return;
    }
    file_.inform("{}: a quote here doesn't enclose its cell, so all quotes in this file are read as text",
                 place_of(*stray));
    scanner_.dialect.quotes = false;
  }

  void check(const CsvLine& line) const {
    const std::vector<std::string>& names = columns_->names();
    const size_t count = line.cells.size();
    if (line.fault != CsvLine::Fault::kNone) {
      throw BadRow(R"({}: {} {}; put the whole cell in quotes, and write a quote inside it as "")", place_of(line),
                   count <= names.size() ? fmt::format("{:?}", names[count - 1]) : fmt::format("cell {}", count),
                   line.fault == CsvLine::Fault::kUnclosedQuote ? "opens a quote that is never closed"
                                                                : "goes on after its closing quote");
    }
    if (count > most_cells_ || (count > names.size() && !trimmed(line.cells.back()).empty())) {
      throw BadRow("{}: has {} cells, but the header has {}; put a cell that holds {:?} in quotes", place_of(line),
                   count, names.size(), scanner_.dialect.separator);
    }
    if (count < fewest_cells_) {
      throw BadRow("{}: ends before {:?}; add the missing {:?}, or put a cell that holds a line break in quotes",
                   place_of(line), names[fewest_cells_ - 1], scanner_.dialect.separator);
    }
  }

  FileBytes file_;
  CsvScanner scanner_;
  std::optional<TableColumns> columns_;
  size_t fewest_cells_ = 0;
  size_t most_cells_ = 0;
};

}  // namespace

bool has_csv_header(std::string_view text, const WantsColumn& is_known, bool may_be_prose) {
  const CsvSample sample = sample_csv(text.substr(0, 1 << 20), is_known);
  const Header& header = sample.header;
  if (sample.separator == '\t') return header.known > 0 && header.filled > 1;
  return may_be_prose ? header.known > 1 && header.index == 0 : header.known > (header.index == 0 ? 0 : 1);
}

std::unique_ptr<RowReader> open_csv_rows(FileBytes file, const ReadOptions& options) {
  return std::make_unique<CsvRows>(std::move(file), options);
}

}  // namespace graft::data
