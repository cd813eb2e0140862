// Reads the markers and the values of a reply.
#pragma once

#include "text/chat/reply_syntax.h"

namespace graft::text {

enum class Match {
  kNo,
  kSoFar,  // The text ends inside the marker.
  kYes
};

// Each method that reads something moves on only if it succeeds.
struct Scanner {
  std::string_view text;
  size_t at = 0;

  std::string_view rest() const { return text.substr(at); }
  void skip_space();
  // Skips the longest start of `space` that comes next.
  void skip_part_of(std::string_view space);

  // Reads a marker up to its last character that isn't white space. Any white space may come before it, and where it
  // has some, any or none will do.
  Match match(std::string_view marker);
  bool take(std::string_view marker) { return match(marker) == Match::kYes; }
  std::string_view take_name();
  // Reads a value in JSON, in Python's notation, or in `style`.
  std::optional<Json> take_value(const ValueStyle& style, int depth = 0);
  // Reads the rest of a string with backslash escapes, through its closing quote.
  std::optional<std::string> take_escaped(char quote);
};

// Returns the text without the longest end of `space` that it ends in.
std::string_view without_part_of(std::string_view space, std::string_view text);

}  // namespace graft::text
