// Python's view of a UTF-8 string: code points, white space and letter case.
#pragma once

#include <string>
#include <string_view>

namespace graft::jinja {

// Returns the character at `position`, and advances `position` past it. Malformed UTF-8 reads as U+FFFD.
char32_t next_character(std::string_view text, size_t& position);
// Returns the character before `position`, and moves `position` to its start.
char32_t previous_character(std::string_view text, size_t& position);
void append_character(char32_t character, std::string& out);
size_t count_characters(std::string_view text);

bool is_space(char32_t character);
bool is_printable(char32_t character);
bool is_line_break(char32_t character);
// Returns the first position, from `position` on, that is not white space.
size_t skip_space(std::string_view text, size_t position = 0);
std::string_view without_trailing_space(std::string_view text);
inline bool is_blank(std::string_view text) { return skip_space(text) == text.size(); }

enum class Case {
  kLower,
  kUpper,
  kCapitalized,
  kTitle,        // str.title(): a word is a run of cased letters.
  kFilterTitle,  // Jinja's filter: a word follows white space, a hyphen or an opening bracket.
};
std::string change_case(std::string_view text, Case wanted);
bool is_lower(std::string_view text);
bool is_upper(std::string_view text);

}  // namespace graft::jinja
