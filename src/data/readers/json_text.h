// Finds the rows in JSON text without parsing them, so that each has a line number and a bad one can be skipped.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace graft::data {

// Python writes NaN and Infinity for missing numbers, though JSON has no such words. They become null.
std::string without_non_finite(std::string_view json);

// Accepts any run of objects and lists of objects, which covers JSON Lines, a list and a lone object.
class JsonSplitter {
 public:
  static constexpr int kMaxDepth = 100;  // Rows are copied and rendered recursively.

  struct Piece {
    std::string_view text;
    std::string place;
    int64_t line = 0;
    bool is_last = false;  // The row is broken in a way that hides the rows after it.
  };

  JsonSplitter(std::string_view text, std::string file) : rest_(text), file_(std::move(file)) {}

  std::optional<Piece> next();

 private:
  [[noreturn]] void refuse_line();
  Piece take_object();

  std::string_view rest_;
  std::string file_;
  int64_t line_ = 1;
  int64_t rows_ = 0;
  int64_t last_row_line_ = 0;
  bool in_list_ = false;
};

}  // namespace graft::data
