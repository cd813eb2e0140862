#include "data/readers/rows.h"

#include "data/names.h"
#include "data/readers/formats.h"
#include "data/readers/text_file.h"
#include "data/sources/data_files.h"

namespace graft::data {
namespace {

// A file of running text is one row's "text". A very long one comes in parts, so that it needn't fit in memory.
class RunningTextRows : public RowReader {
 public:
  explicit RunningTextRows(FileBytes file) : file_(std::move(file)), rest_(running_text(file_)) {}

  std::optional<Row> next() override {
    if (rest_.empty()) return std::nullopt;
    file_.reached(rest_);
    const std::string_view part = rest_.substr(0, next_part_size());
    rest_.remove_prefix(part.size());
    Row row{Json{{"text", part}}, fmt::format("{}:{}", file_.name(), line_), /*is_continued=*/!rest_.empty()};
    line_ += std::ranges::count(part, '\n');
    return row;
  }

 private:
  static constexpr size_t kPartBytes = 1 << 18;

  // A part ends with a paragraph if it can, or else a line, a word or a character. The last part is never a small
  // remainder.
  size_t next_part_size() const {
    if (rest_.size() < 2 * kPartBytes) return rest_.size();
    const std::string_view window = rest_.substr(kPartBytes, kPartBytes / 2);
    for (const std::string_view end : {"\n\n", "\n"}) {
      if (const size_t at = window.find(end); at != std::string_view::npos) return kPartBytes + at + end.size();
    }
    if (const size_t space = window.find(' '); space != std::string_view::npos) return kPartBytes + space;
    const auto opens_character = [](char byte) { return (byte & 0xC0) != 0x80; };
    return kPartBytes + (std::ranges::find_if(window, opens_character) - window.begin());
  }

  FileBytes file_;
  std::string_view rest_;
  int64_t line_ = 1;
};

void refuse_known_others(const FileBytes& file) {
  using std::string_view_literals::operator""sv;
  for (const auto& [magic, advice] : std::initializer_list<std::pair<std::string_view, std::string_view>>{
           {"version https://git-lfs", "is a Git LFS pointer, not the data; run `git lfs pull`"},
           {"\xD0\xCF\x11\xE0", "is an old .xls workbook, or one with a password; save it as plain .xlsx or CSV"},
           {"\xFD\x37zXZ\0"sv, "xz is not supported; unpack it, or use gzip or zstd"},
           {"BZh91AY&SY", "bzip2 is not supported; unpack it, or use gzip or zstd"},
           {"<!DOCTYPE html", "is a web page, not the data; download the raw file"}}) {
    if (same_name(file.bytes().substr(0, magic.size()), magic)) throw InputError("{}: {}", file.name(), advice);
  }
}

// A title or a line of prose may open with a bracket too, but hardly with {" or [{".
bool opens_with_json_row(std::string_view text) {
  if (text.starts_with('[')) text = trimmed(text.substr(1));
  return text.starts_with('{') && trimmed(text.substr(1)).starts_with('"');
}

std::unique_ptr<RowReader> open_text_rows(FileBytes file, const std::string& extension, const ReadOptions& options) {
  convert_to_utf8(file, options);
  const std::string_view text = trimmed(without_bom(file.bytes()));
  const bool is_table = is_one_of(extension, {".csv", ".tsv"});
  const bool is_plain = extension == ".txt";
  const bool has_bracket = text.starts_with('{') || text.starts_with('[');
  if (text.empty() || (is_table || is_plain ? opens_with_json_row(text) : has_bracket)) {
    return open_json_rows(std::move(file), options);
  }
  if (const std::string_view start = text.substr(0, 512); 8 * std::ranges::count(start, '\0') > std::ssize(start)) {
    throw InputError("{}: is not text, or is an archive, or UTF-16 without a byte-order mark; {}", file.name(),
                     encoding_advice(options));
  }
  const bool is_csv = is_table || has_csv_header(text, options.is_known, /*may_be_prose=*/is_plain);
  if (!is_csv && !is_plain) {
    if (is_one_of(extension, {".json", ".jsonl", ".ndjson"})) return open_json_rows(std::move(file), options);
    throw InputError("{}: is not JSON, Parquet, Arrow or xlsx; if it is a table or plain text, name it .csv or .txt",
                     file.name());
  }
  require_utf8(file, options);
  return is_csv ? open_csv_rows(std::move(file), options) : std::make_unique<RunningTextRows>(std::move(file));
}

}  // namespace

std::unique_ptr<RowReader> open_rows(const fs::path& path, const ReadOptions& options, const Notify& notify) {
  FileBytes file(path, notify);
  const std::string_view bytes = file.bytes();
  const std::string extension = format_extension(path.string());
  refuse_known_others(file);
  if (bytes.starts_with("PK\x03\x04")) return open_xlsx_rows(std::move(file), options);
  if (bytes.starts_with("ARROW1") || bytes.starts_with("\xFF\xFF\xFF\xFF")) {
    return open_arrow_rows(std::move(file), options);
  }
  const bool is_json = opens_with_json_row(trimmed(without_bom(bytes)));
  if (bytes.starts_with("PAR1") || (extension == ".parquet" && !is_json)) {
    return open_parquet_rows(std::move(file), options);
  }
  if (is_one_of(extension, {".arrow", ".feather"}) && !is_json) return open_arrow_rows(std::move(file), options);
  return open_text_rows(std::move(file), extension, options);
}

}  // namespace graft::data
