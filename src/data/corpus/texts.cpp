#include "data/corpus/texts.h"

#include <algorithm>

#include "base/spelling.h"
#include "data/readers/text_file.h"
#include "data/shapes/columns.h"
#include "data/sources/data_files.h"

namespace graft::data {
namespace {

constexpr std::string_view kBlanks = " \t\r\n";

bool is_plain_text(const fs::path& file) { return format_extension(file.string()) == ".txt"; }

// Returns the end of the first word that ends after `at`, or the end of the text. A token seldom spans such a place.
size_t word_end(std::string_view text, size_t at) {
  return std::min(text.find_first_of(kBlanks, text.find_first_not_of(kBlanks, at)), text.size());
}

size_t character_start(std::string_view text, size_t at) {
  while (at > 0 && at < text.size() && (text[at] & 0xC0) == 0x80) --at;
  return std::min(at, text.size());
}

}  // namespace

TextReader::TextReader(std::vector<fs::path> files, std::string column, const std::string& encoding)
    : files_(std::move(files)), column_(std::move(column)) {
  const auto is_text = [column = column_](std::string_view name) { return same_name(trimmed(name), column); };
  reading_ = {.is_known = is_text, .is_ignored = std::not_fn(is_text), .encoding = encoding, .has_skip_flag = false};
  for (const fs::path& file : files_) {
    starts_.push_back(starts_.back() + (fs::is_regular_file(file) ? static_cast<int64_t>(fs::file_size(file)) : 0));
  }
}

int64_t TextReader::bytes_read() const {
  return opened_ == 0 ? 0 : std::min(starts_[opened_ - 1] + read_in_file_, starts_[opened_]);
}

std::optional<TextPiece> TextReader::next() {
  if (at_ == document_.size() && !next_document()) return std::nullopt;
  const size_t begin = at_;
  at_ = word_end(document_, begin + kPieceBytes);
  read_in_file_ += static_cast<int64_t>(at_ - begin);
  const size_t from = begin == 0 ? 0 : character_start(document_, begin - kContextBytes);
  const size_t to = character_start(document_, at_ + kContextBytes);
  return TextPiece{std::string(document_.substr(from, to - from)), begin - from, at_ - from, place_};
}

bool TextReader::next_document() {
  at_ = 0;
  document_ = {};
  while (true) {
    if (const std::optional<Row> row = rows_ ? rows_->next() : std::nullopt) {
      take_row(*row);
      return true;
    }
    rows_.reset();
    if (opened_ == files_.size()) return false;
    const fs::path& file = files_[opened_++];
    read_in_file_ = 0;
    if (is_plain_text(file)) {
      take_file(file);
      return true;
    }
    rows_ = open_rows(file, reading_);
  }
}

void TextReader::take_row(const Row& row) {
  place_ = row.place;
  try {
    const Field* field = find_field(row.columns, column_);
    if (field == nullptr) {
      throw InputError("no column {:?}; the row has {}. Name the text's column with {}", column_,
                       list_columns(row.columns), spell("json-keys"));
    }
    document_ = owned_ = text_of(*field);
  } catch (const InputError& error) {
    throw InputError("{}: {}", place_, error.what());
  }
}

void TextReader::take_file(const fs::path& path) {
  place_ = path.string();
  file_.emplace(path);
  convert_to_utf8(*file_, reading_);
  require_utf8(*file_, reading_);
  document_ = running_text(*file_);
  if (document_.starts_with("version https://git-lfs")) {
    throw InputError("{}: is a Git LFS pointer, not the text; run `git lfs pull`", place_);
  }
}

}  // namespace graft::data
