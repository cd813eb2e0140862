#include "text/chat/scanner.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

namespace graft::text {
namespace {

constexpr int kDeepestValue = 100;

bool is_blank(char letter) { return letter == ' ' || letter == '\t' || letter == '\r' || letter == '\n'; }

std::optional<uint32_t> take_hexadecimal(Scanner& scanner, size_t digits) {
  const std::string_view text = scanner.rest().substr(0, digits);
  uint32_t value = 0;
  if (text.size() < digits || std::from_chars(text.begin(), text.end(), value, 16).ptr != text.end())
    return std::nullopt;
  scanner.at += digits;
  return value;
}

// The backslash has been read.
bool add_escape(Scanner& scanner, std::string& text) {
  if (scanner.rest().empty()) return false;
  const char letter = scanner.text[scanner.at++];
  constexpr std::string_view kLetters = "bfnrt\"'/\\", kMeanings = "\b\f\n\r\t\"'/\\";
  if (letter != 'u' && letter != 'U' && letter != 'x') {
    const size_t known = kLetters.find(letter);
    text += known == std::string_view::npos ? std::string{'\\', letter} : std::string{kMeanings[known]};
    return true;
  }
  std::optional<uint32_t> point = take_hexadecimal(scanner, letter == 'x' ? 2 : letter == 'u' ? 4 : 8);
  if (point >= 0xD800U && point < 0xDC00U && scanner.rest().starts_with("\\u")) {
    scanner.at += 2;
    const std::optional<uint32_t> low = take_hexadecimal(scanner, 4);
    if (!low || *low < 0xDC00 || *low > 0xDFFF) return false;
    point = 0x10000 + ((*point - 0xD800) << 10) + (*low - 0xDC00);
  }
  if (!point || !utf8proc_codepoint_valid(static_cast<int32_t>(*point))) return false;
  std::array<uint8_t, 4> bytes{};
  text.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(static_cast<int32_t>(*point), bytes.data()));
  return true;
}

std::optional<std::string> take_until(Scanner& scanner, std::string_view end) {
  const size_t size = scanner.rest().find(end);
  if (size == std::string_view::npos) return std::nullopt;
  return std::string(scanner.text.substr(std::exchange(scanner.at, scanner.at + size + end.size()), size));
}

std::optional<std::string> take_string(Scanner& scanner, const ValueStyle& style) {
  if (!style.raw_quote.empty() && scanner.take(style.raw_quote)) return take_until(scanner, style.raw_quote);
  if (scanner.take("\"")) return scanner.take_escaped('"');
  return scanner.take("'") ? scanner.take_escaped('\'') : std::nullopt;
}

std::optional<Json> take_members(Scanner& scanner, bool is_object, const ValueStyle& style, int depth) {
  Json made = is_object ? Json::object() : Json::array();
  const char* close = is_object ? "}" : "]";
  while (!scanner.take(close)) {
    if (!made.empty() && !scanner.take(",")) return std::nullopt;
    std::optional<std::string> key = is_object ? take_string(scanner, style) : "";
    if (is_object && !key && style.has_bare_keys) {
      scanner.skip_space();
      key = take_until(scanner, ":");
    } else if (is_object && !scanner.take(":")) {
      return std::nullopt;
    }
    std::optional<Json> value = key ? scanner.take_value(style, depth + 1) : std::nullopt;
    if (!value) return std::nullopt;
    (is_object ? made[*key] : made.emplace_back()) = *std::move(value);
  }
  return std::optional<Json>(std::in_place, std::move(made));
}

std::optional<Json> take_any_value(Scanner& scanner, const ValueStyle& style, int depth) {
  const auto found = [](Json value) { return std::optional<Json>(std::in_place, std::move(value)); };
  if (scanner.take("{")) return take_members(scanner, true, style, depth);
  if (scanner.take("[")) return take_members(scanner, false, style, depth);
  if (scanner.take("true") || scanner.take("True")) return found(true);
  if (scanner.take("false") || scanner.take("False")) return found(false);
  if (scanner.take("null") || scanner.take("None")) return found(nullptr);
  scanner.skip_space();
  if (const std::string_view digits = scanner.rest().substr(0, scanner.rest().find_first_not_of("+-.0123456789eE"));
      !digits.empty()) {
    scanner.at += digits.size();
    return Json::accept(digits) ? found(Json::parse(digits)) : std::nullopt;
  }
  const std::optional<std::string> text = take_string(scanner, style);
  return text ? found(*text) : std::nullopt;
}

}  // namespace

void Scanner::skip_space() {
  while (at < text.size() && is_blank(text[at])) ++at;
}

void Scanner::skip_part_of(std::string_view space) { at += std::ranges::mismatch(space, rest()).in1 - space.begin(); }

std::string_view without_part_of(std::string_view space, std::string_view text) {
  for (; !space.empty() && text.ends_with(space.back()); space.remove_suffix(1)) text.remove_suffix(1);
  return text;
}

std::string_view Scanner::take_name() {
  const auto is_in_name = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '-' || letter == '.' || letter >= 0x80;
  };
  const size_t begin = at;
  while (at < text.size() && is_in_name(text[at])) ++at;
  return text.substr(begin, at - begin);
}

Match Scanner::match(std::string_view marker) {
  marker = SpacedMarker(marker).core;
  if (marker.empty()) return Match::kYes;
  Scanner ahead = *this;
  ahead.skip_space();
  for (const char letter : marker) {
    if (ahead.rest().empty()) return Match::kSoFar;
    if (is_blank(letter)) {
      ahead.skip_space();
    } else if (letter == kNameAgain || letter == kCallId) {
      ahead.take_name();
    } else if (text[ahead.at++] != letter) {
      return Match::kNo;
    }
  }
  at = ahead.at;
  return Match::kYes;
}

std::optional<std::string> Scanner::take_escaped(char quote) {
  std::string made;
  for (Scanner ahead = *this; ahead.at < text.size();) {
    const char letter = text[ahead.at++];
    if (letter == quote) {
      at = ahead.at;
      return made;
    }
    if (letter != '\\') {
      made += letter;
    } else if (!add_escape(ahead, made)) {
      break;
    }
  }
  return std::nullopt;
}

std::optional<Json> Scanner::take_value(const ValueStyle& style, int depth) {
  Scanner ahead = *this;
  std::optional<Json> value = depth < kDeepestValue ? take_any_value(ahead, style, depth) : std::nullopt;
  if (value) at = ahead.at;
  return value;
}

}  // namespace graft::text
