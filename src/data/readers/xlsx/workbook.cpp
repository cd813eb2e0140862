#include "data/readers/xlsx/workbook.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "data/names.h"
#include "data/readers/xlsx/cell_text.h"

namespace graft::data {
namespace {

constexpr int32_t kSheetColumns = 16384;

template <class Number>
Number parse_or(std::string_view digits, Number otherwise) {
  Number value{};
  const auto [end, status] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  return status == std::errc() && end == digits.data() + digits.size() ? value : otherwise;
}

struct CellAddress {
  int32_t column = -1;
  int32_t row = 0;

  explicit CellAddress(std::string_view name) {  // "AB12"
    for (; !name.empty() && name[0] >= 'A' && name[0] <= 'Z' && column < kSheetColumns; name.remove_prefix(1)) {
      column = (column + 1) * 26 + (name[0] - 'A');
    }
    row = parse_or(name, 0);
  }
};

struct Relation {
  std::string type;  // The last word of the type's URL, such as "worksheet".
  std::string part;
};

// Returns the files of the archive that `source` refers to, by id.
std::map<std::string, Relation> relations_of(ZippedXml& archive, const fs::path& source) {
  std::map<std::string, Relation> relations;
  const fs::path list = source.parent_path() / "_rels" / (source.filename().string() + ".rels");
  if (!archive.has(list)) return relations;
  archive.parse(list, [&](const XmlTag& tag) {
    if (tag.name != "Relationship") return;
    relations[std::string(tag["Id"])] = {fs::path(tag["Type"]).filename(),
                                         (source.parent_path() / tag["Target"]).lexically_normal().relative_path()};
  });
  return relations;
}

// Joins the runs of a string, without the phonetic guides (furigana) of Japanese text.
struct RichText {
  std::string stored;
  bool in_reading_aid = false;

  void open(std::string_view name) { in_reading_aid |= name == "rPh"; }
  void close(std::string_view name, const std::string& text) {
    if (name == "rPh") in_reading_aid = false;
    if (name == "t" && !in_reading_aid) stored += text;
  }
  std::string take() { return without_cell_escapes(std::exchange(stored, {})); }
};

}  // namespace

class Workbook::SheetParser {
 public:
  explicit SheetParser(Workbook& book) : book_(book) {}

  void open(const XmlTag& tag) {
    inline_text_.open(tag.name);
    if (tag.name == "row") {
      row_ = parse_or<int32_t>(tag["r"], 0) > 0 ? parse_or<int32_t>(tag["r"], 0) : row_ + 1;
      column_ = -1;
    } else if (tag.name == "c") {
      column_ = tag["r"].empty() ? column_ + 1 : CellAddress(tag["r"]).column;
      if (column_ < 0 || column_ >= kSheetColumns) book_.archive_.refuse("a cell lies outside its sheet");
      type_ = tag["t"];
      const auto style = parse_or<size_t>(tag["s"], 0);
      format_ = style < book_.styles_.size() ? book_.styles_[style] : &book_.general_;
      value_.clear();
      has_formula_ = false;
    } else if (tag.name == "f") {
      has_formula_ = true;
    } else if (tag.name == "mergeCell") {
      const std::string_view range = tag["ref"];
      fill_down(CellAddress(range.substr(0, range.find(':'))), CellAddress(range.substr(range.find(':') + 1)).row);
    }
  }

  void close(std::string_view name, const std::string& text) {
    inline_text_.close(name, text);
    if (name == "v") value_ = text;
    if (name != "c") return;
    if (const SheetCell cell = finish_cell(); !cell.text.empty()) cells[row_].push_back(cell);
  }

  SheetCells cells;

 private:
  using Kind = SheetCell::Kind;

  SheetCell finish_cell() {
    if (type_ == "inlineStr") return kept(inline_text_.take());
    if (type_ == "str") return kept(without_cell_escapes(value_));
    if (value_.empty()) return {has_formula_ ? "=" : "", column_, Kind::kUncalculated};
    if (type_ == "s") {
      const auto index = parse_or<size_t>(value_, SIZE_MAX);
      if (index >= book_.shared_strings_.size()) book_.archive_.refuse("a cell's text is missing");
      return {book_.shared_strings_[index], column_, Kind::kText, format_};
    }
    if (type_ == "b") return {is_one_of(value_, {"1", "true"}) ? "TRUE" : "FALSE", column_};
    if (type_ == "e") return kept(value_, Kind::kError);
    const double number =
        type_ == "d" ? days_of_iso_date(value_, book_.from_1904_).value_or(NAN) : parse_or<double>(value_, NAN);
    if (std::isnan(number) || (type_ == "d" && format_->code() == "General")) return kept(value_);
    SheetCell cell = kept(value_, Kind::kNumber);
    cell.number = number;
    return cell;
  }

  SheetCell kept(std::string text, Kind kind = Kind::kText) {
    return {book_.other_strings_.emplace_back(std::move(text)), column_, kind, format_};
  }

  // A cell that is merged across rows, such as a system prompt, is stored only in the first. This copies it down.
  void fill_down(CellAddress first, int64_t last_row) {
    auto row = cells.find(first.row);
    if (row == cells.end()) return;
    const auto found = std::ranges::find(row->second, first.column, &SheetCell::column);
    if (found == row->second.end()) return;
    const SheetCell cell = *found;
    for (++row; row != cells.end() && row->first <= last_row; ++row) {
      if (++filled_ > kMostFilled) book_.archive_.refuse("it has too many merged cells");
      row->second.push_back(cell);
    }
  }

  static constexpr int64_t kMostFilled = 10'000'000;

  Workbook& book_;
  int64_t row_ = 0;
  int32_t column_ = -1;
  std::string type_;
  const CellFormat* format_ = nullptr;
  std::string value_;
  bool has_formula_ = false;
  RichText inline_text_;
  int64_t filled_ = 0;
};

Workbook::Workbook(const FileBytes& file) : archive_(file) {
  std::string main;
  for (const auto& [id, relation] : relations_of(archive_, "")) {
    if (relation.type == "officeDocument") main = relation.part;
  }
  std::map<std::string, Relation> relations = relations_of(archive_, main);
  if (main.ends_with(".xml")) {
    archive_.parse(main, [&](const XmlTag& tag) {
      if (tag.name == "workbookPr") from_1904_ |= is_one_of(tag["date1904"], {"1", "true"});
      if (tag.name != "sheet" || is_one_of(tag["state"], {"hidden", "veryHidden"})) return;
      const Relation& relation = relations[std::string(tag["id"])];
      if (relation.type == "worksheet") sheets_.push_back({std::string(tag["name"]), relation.part});
    });
  }
  if (sheets_.empty()) {
    throw InputError("{}: is a zip archive, but not an xlsx workbook; unpack it, or save it as .xlsx or CSV",
                     file.name());
  }
  for (const auto& [id, relation] : relations) {
    if (relation.type == "sharedStrings" && archive_.has(relation.part)) read_shared_strings(relation.part);
    if (relation.type == "styles") read_styles(relation.part);
  }
}

SheetCells Workbook::read(const Sheet& sheet) {
  SheetParser parser(*this);
  archive_.parse(
      sheet.part, [&](const XmlTag& tag) { parser.open(tag); },
      [&](std::string_view name, const std::string& text) { parser.close(name, text); });
  return std::move(parser.cells);
}

void Workbook::read_shared_strings(const std::string& part) {
  RichText string;
  archive_.parse(
      part, [&](const XmlTag& tag) { string.open(tag.name); },
      [&](std::string_view name, const std::string& text) {
        string.close(name, text);
        if (name == "si") shared_strings_.push_back(string.take());
      });
}

void Workbook::read_styles(const std::string& part) {
  bool in_cell_styles = false;
  archive_.parse(
      part,
      [&](const XmlTag& tag) {
        const auto id = parse_or<int64_t>(tag["numFmtId"], 0);
        in_cell_styles |= tag.name == "cellXfs";
        if (tag.name == "numFmt") formats_.try_emplace(id, tag["formatCode"], from_1904_);
        if (tag.name != "xf" || !in_cell_styles) return;
        styles_.push_back(&formats_.try_emplace(id, builtin_format_code(id), from_1904_).first->second);
      },
      [&](std::string_view name, const std::string& /*text*/) { in_cell_styles &= name != "cellXfs"; });
}

}  // namespace graft::data
