#include "text/chat/jinja/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

namespace graft::jinja {
namespace {

bool is_continuation(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) == 0x80; }

utf8proc_category_t category(char32_t character) { return utf8proc_category(static_cast<int32_t>(character)); }

bool is_small(char32_t character) {
  return category(character) == UTF8PROC_CATEGORY_LL || utf8proc_islower(static_cast<int32_t>(character)) != 0;
}

bool is_capital(char32_t character) {
  return category(character) == UTF8PROC_CATEGORY_LU || utf8proc_isupper(static_cast<int32_t>(character)) != 0;
}

bool is_cased(char32_t character) {
  return is_small(character) || is_capital(character) || category(character) == UTF8PROC_CATEGORY_LT;
}

bool is_case_ignorable(char32_t character) {
  const auto kind = category(character);
  return kind == UTF8PROC_CATEGORY_MN || kind == UTF8PROC_CATEGORY_ME || kind == UTF8PROC_CATEGORY_CF ||
         kind == UTF8PROC_CATEGORY_LM || kind == UTF8PROC_CATEGORY_SK ||
         std::u32string_view(U"'.:·‘’").find(character) != std::u32string_view::npos;
}

// Whether the character at [begin, end) is the last letter of a word of two or more, where Σ becomes the final sigma ς.
bool ends_word(std::string_view text, size_t begin, size_t end) {
  char32_t before = U'.';
  while (begin > 0 && is_case_ignorable(before)) before = previous_character(text, begin);
  char32_t after = U'.';
  while (end < text.size() && is_case_ignorable(after)) after = next_character(text, end);
  return is_cased(before) && !is_cased(after);
}

void append_lower(char32_t character, std::string& out) {
  append_character(utf8proc_tolower(static_cast<int32_t>(character)), out);
  if (character == U'İ') append_character(U'\u0307', out);
}

// A letter whose capital is several letters (ß, ﬁ) is expanded by its case folding, which is then capitalised.
void append_upper(char32_t character, bool title, std::string& out) {
  std::array<int32_t, 4> letters{};
  const auto code = static_cast<int32_t>(character);
  const auto count = utf8proc_decompose_char(code, letters.data(), letters.size(), UTF8PROC_CASEFOLD, nullptr);
  const auto capital = title ? utf8proc_totitle : utf8proc_toupper;
  const bool has_title_form = title && category(capital(code)) == UTF8PROC_CATEGORY_LT;
  if (count <= 1 || is_capital(character) || has_title_form) return append_character(capital(code), out);
  append_character(capital(letters[0]), out);
  for (int i = 1; i < count; ++i) append_character(title ? letters[i] : capital(letters[i]), out);
}

bool starts_word(Case wanted, bool first, char32_t previous) {
  switch (wanted) {
    case Case::kLower:
      return false;
    case Case::kUpper:
      return true;
    case Case::kCapitalized:
      return first;
    case Case::kTitle:
      return !is_cased(previous);
    case Case::kFilterTitle:
      return is_space(previous) || std::u32string_view(U"-({[<").find(previous) != std::u32string_view::npos;
  }
  return false;
}

bool all_cased_are(std::string_view text, bool (*wanted)(char32_t)) {
  bool found = false;
  for (size_t position = 0; position < text.size();) {
    const char32_t character = next_character(text, position);
    if (!is_cased(character)) continue;
    if (!wanted(character)) return false;
    found = true;
  }
  return found;
}

}  // namespace

char32_t next_character(std::string_view text, size_t& position) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(text.data() + position);
  const size_t begin = position++;
  while (position < text.size() && is_continuation(text[position])) ++position;
  if (bytes[0] < 0x80) return bytes[0];
  int32_t character = 0;
  return utf8proc_iterate(bytes, static_cast<ssize_t>(position - begin), &character) > 0 ? character : 0xFFFD;
}

char32_t previous_character(std::string_view text, size_t& position) {
  --position;
  while (position > 0 && is_continuation(text[position])) --position;
  size_t end = position;
  return next_character(text, end);
}

void append_character(char32_t character, std::string& out) {
  std::array<uint8_t, 4> bytes{};
  out.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(static_cast<int32_t>(character), bytes.data()));
}

size_t count_characters(std::string_view text) {
  return text.empty() ? 0 : text.size() - std::count_if(text.begin() + 1, text.end(), is_continuation);
}

bool is_space(char32_t character) {
  if (character < 0x80) return (character >= 0x09 && character <= 0x0D) || (character >= 0x1C && character <= 0x20);
  return is_line_break(character) || category(character) == UTF8PROC_CATEGORY_ZS;
}

bool is_printable(char32_t character) {
  // utf8proc numbers the separator and control categories last.
  const auto kind = category(character);
  return character == U' ' || (kind != UTF8PROC_CATEGORY_CN && kind < UTF8PROC_CATEGORY_ZS);
}

bool is_line_break(char32_t character) {
  return std::u32string_view(U"\n\v\f\r\x1C\x1D\x1E\x85\u2028\u2029").find(character) != std::u32string_view::npos;
}

size_t skip_space(std::string_view text, size_t position) {
  for (size_t next = position; next < text.size() && is_space(next_character(text, next));) position = next;
  return position;
}

std::string_view without_trailing_space(std::string_view text) {
  for (size_t end = text.size(); end > 0 && is_space(previous_character(text, end));) text = text.substr(0, end);
  return text;
}

std::string change_case(std::string_view text, Case wanted) {
  std::string out;
  char32_t previous = U' ';
  // Where the final-sigma test may start looking. Jinja's filter lowercases the rest of each word as a separate string.
  size_t context = 0;
  for (size_t position = 0; position < text.size();) {
    const size_t begin = position;
    const char32_t character = next_character(text, position);
    if (starts_word(wanted, begin == 0, previous)) {
      append_upper(character, wanted == Case::kCapitalized || wanted == Case::kTitle, out);
      if (wanted == Case::kFilterTitle) context = position;
    } else if (character == U'Σ' && ends_word(text.substr(context), begin - context, position - context)) {
      append_character(U'ς', out);
    } else {
      append_lower(character, out);
    }
    previous = character;
  }
  return out;
}

bool is_lower(std::string_view text) { return all_cased_are(text, is_small); }

bool is_upper(std::string_view text) { return all_cased_are(text, is_capital); }

}  // namespace graft::jinja
