#include "data/json_text.h"

#include <algorithm>

#include "base/error.h"
#include "base/files.h"

namespace graft::data {
namespace {

// The index of the quote that closes the string opened at `open`, or npos.
size_t closing_quote(std::string_view text, size_t open) {
  for (size_t at = text.find('"', open + 1); at != std::string_view::npos; at = text.find('"', at + 1)) {
    const size_t backslashes = at - 1 - text.find_last_not_of('\\', at - 1);
    if (backslashes % 2 == 0) return at;
  }
  return std::string_view::npos;
}

void append_utf8(std::string& text, char32_t code) {
  const int tail = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  const unsigned lead = tail == 0 ? 0 : 0xFF80U >> tail;
  text += static_cast<char>(lead | code >> (6 * tail));
  for (int byte = tail - 1; byte >= 0; --byte) text += static_cast<char>(0x80 | (code >> (6 * byte) & 0x3F));
}

}  // namespace

std::optional<std::string> from_utf16(std::string_view bytes, const std::string& file) {
  const bool big_endian = bytes.starts_with("\xFE\xFF");
  if (!big_endian && !bytes.starts_with("\xFF\xFE")) return std::nullopt;
  std::string text;
  const auto damaged = [&] {
    return InputError("{}:{}: not valid UTF-16; save the file as UTF-8", file, std::ranges::count(text, '\n') + 1);
  };
  const auto take_unit = [&]() -> char32_t {
    if (bytes.size() < 2) throw damaged();
    const auto first = static_cast<uint8_t>(bytes[0]);
    const auto second = static_cast<uint8_t>(bytes[1]);
    bytes.remove_prefix(2);
    return big_endian ? first << 8 | second : second << 8 | first;
  };
  while (!bytes.empty()) {
    char32_t code = take_unit();
    if (code >= 0xD800 && code < 0xE000) {
      const char32_t low = take_unit();
      if (code >= 0xDC00 || low < 0xDC00 || low >= 0xE000) throw damaged();
      code = 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00);
    }
    if (code == 0) throw damaged();  // UTF-32 opens with the same two bytes.
    append_utf8(text, code);
  }
  return text;
}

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
  // Joined files have byte-order marks between their rows.
  for (; !(rest_ = without_bom(rest_)).empty(); rest_.remove_prefix(1)) {
    const char letter = rest_.front();
    if (letter == '{') return take_object();
    if (letter == '\n') {
      ++line_;
    } else if (letter == (in_list_ ? ']' : '[')) {
      in_list_ = !in_list_;
    } else if (std::string_view(" \t\r,").find(letter) == std::string_view::npos) {
      throw InputError("{}:{}: expected a row, which is a JSON object such as {{\"text\": \"...\"}}, but found {:?}",
                       file_, line_, rest_.substr(0, std::min<size_t>(rest_.find_first_of("\r\n"), 30)));
    }
  }
  if (in_list_) throw InputError("{}:{}: the list of rows has no closing ]; the file may be cut short", file_, line_);
  return std::nullopt;
}

// An object that is never closed takes the rest of the text: the parser then says where it goes wrong.
JsonSplitter::Piece JsonSplitter::take_object() {
  Piece piece{.place = fmt::format("{}:{}", file_, line_), .line = line_};
  ++rows_;
  if (in_list_ || line_ == last_row_line_) piece.place += fmt::format(" (row {})", rows_);
  last_row_line_ = line_;

  size_t end = 0;
  int depth = 0;
  do {
    const char letter = rest_[end];
    if (letter == '"') end = std::min(closing_quote(rest_, end), rest_.size() - 1);
    if (letter == '\n') ++line_;
    if (letter == '{' || letter == '[') ++depth;
    if (letter == '}' || letter == ']') --depth;
  } while (++end < rest_.size() && depth > 0 && depth <= kMaxDepth);
  piece.text = rest_.substr(0, end);
  rest_.remove_prefix(end);
  return piece;
}

}  // namespace graft::data
