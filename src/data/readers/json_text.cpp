#include "data/readers/json_text.h"

#include <algorithm>

#include "base/error.h"
#include "base/files.h"
#include "data/readers/rows.h"

namespace graft::data {
namespace {

// Returns the index of the quote that closes the string opened at `open`, or npos.
size_t closing_quote(std::string_view text, size_t open) {
  for (size_t at = text.find('"', open + 1); at != std::string_view::npos; at = text.find('"', at + 1)) {
    const size_t backslashes = at - 1 - text.find_last_not_of('\\', at - 1);
    if (backslashes % 2 == 0) return at;
  }
  return std::string_view::npos;
}

}  // namespace

std::string without_non_finite(std::string_view json) {
  std::string result;
  while (!json.empty()) {
    size_t length = 1;
    if (json.front() == '"') length = std::min(closing_quote(json, 0), json.size() - 1) + 1;
    std::string_view piece = json.substr(0, length);
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (!json.starts_with(word)) continue;
      piece = "null";
      length = word.size();
    }
    result += piece;
    json.remove_prefix(length);
  }
  return result;
}

std::optional<JsonSplitter::Piece> JsonSplitter::next() {
  // Concatenated files have byte-order marks between their rows.
  for (; !(rest_ = without_bom(rest_)).empty(); rest_.remove_prefix(1)) {
    const char letter = rest_.front();
    if (letter == '{') return take_object();
    if (letter == '\n') {
      ++line_;
    } else if (letter == (in_list_ ? ']' : '[')) {
      in_list_ = !in_list_;
    } else if (std::string_view(" \t\r,").find(letter) == std::string_view::npos) {
      refuse_line();
    }
  }
  if (in_list_) throw InputError("{}:{}: the list of rows has no closing ]; the file may be cut short", file_, line_);
  return std::nullopt;
}

void JsonSplitter::refuse_line() {
  const std::string_view line = rest_.substr(0, rest_.find_first_of("\r\n"));
  const std::string message =
      fmt::format(R"({}:{}: expected a row, which is a JSON object such as {{"text": "..."}}, but found {:?})", file_,
                  line_, line.substr(0, 30));
  if (in_list_ || line.find('{') != std::string_view::npos) throw InputError("{}", message);
  rest_.remove_prefix(line.size());
  throw BadRow("{}", message);
}

// An unclosed object is taken up to the first character that can't continue it, so that the parser reports the error.
JsonSplitter::Piece JsonSplitter::take_object() {
  Piece piece{.place = fmt::format("{}:{}", file_, line_), .line = line_};
  const bool shares_line = in_list_ || line_ == last_row_line_;
  ++rows_;
  if (shares_line) piece.place += fmt::format(" (row {})", rows_);
  last_row_line_ = line_;

  size_t end = 0;
  int depth = 0;
  char before = ',';  // The last character that isn't a blank.
  do {
    const char letter = rest_[end];
    if (letter == '{' && before != ',' && before != ':' && before != '[') break;
    if (letter == '"') {
      const size_t close = std::min(closing_quote(rest_, end), rest_.size() - 1);
      end = std::min(rest_.substr(0, close).find('\n', end), close);
      if (end < close) break;
    }
    if (letter == '{' || letter == '[') ++depth;
    if (letter == '}' || letter == ']') --depth;
    if (letter > ' ') before = letter;
  } while (++end < rest_.size() && depth > 0 && depth <= kMaxDepth);
  piece.text = rest_.substr(0, depth == 0 ? end : end + 1);

  piece.is_last = piece.text.ends_with(']');  // That bracket closes the list.
  if (depth > 0) {
    // In JSON Lines the next row opens a line. Anywhere else there is no telling where it starts.
    end = std::min(rest_.find("\n{"), rest_.size());
    const size_t line_end = std::min(rest_.find('\n'), end);
    piece.is_last = shares_line || rest_.substr(0, end).find('{', line_end) != std::string_view::npos;
  }
  line_ += std::ranges::count(rest_.substr(0, end), '\n');
  rest_.remove_prefix(end);
  return piece;
}

}  // namespace graft::data
