// Data files as a stream of text, in pieces that threads can encode side by side.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "data/readers/file_bytes.h"
#include "data/readers/rows.h"

namespace graft::data {

// A document, or a part of a long one. The part is [begin, end); the text around it is context for the tokenizer.
struct TextPiece {
  std::string text;
  size_t begin = 0;
  size_t end = 0;
  std::string place;

  bool is_first() const { return begin == 0; }
  bool is_last() const { return end == text.size(); }
};

// A row's `column` is a document, and so is a whole .txt file, with LF for its line ends.
class TextReader {
 public:
  static constexpr size_t kPieceBytes = 1 << 18;
  static constexpr size_t kContextBytes = 1 << 12;

  TextReader(std::vector<fs::path> files, std::string column, const std::string& encoding = {});

  std::optional<TextPiece> next();
  // For a progress bar. Within a file of rows, bytes_read() counts only their text.
  int64_t bytes() const { return starts_.back(); }
  int64_t bytes_read() const;

 private:
  bool next_document();
  void take_row(const Row& row);
  void take_file(const fs::path& path);

  std::vector<fs::path> files_;
  std::string column_;
  ReadOptions reading_;
  std::vector<int64_t> starts_ = {0};  // Each file's offset, and the end, as if they were joined.
  size_t opened_ = 0;
  int64_t read_in_file_ = 0;
  std::unique_ptr<RowReader> rows_;

  std::optional<FileBytes> file_;
  std::string owned_;
  std::string_view document_;  // It points into one of the two members above.
  std::string place_;
  size_t at_ = 0;
};

}  // namespace graft::data
