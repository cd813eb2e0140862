// Converts values to text, as Python's str, repr and json.dumps do.
#pragma once

#include <optional>
#include <string>

#include "text/chat/jinja/value.h"

namespace graft::jinja {

void append_str(const Value& value, Text& out);
void append_repr(const Value& value, Text& out);
Value to_str(const Value& value, Budget& budget);
// Returns a markup string.
Value escape_html(const Value& value, Budget& budget);
// Returns the character's escape, such as \xe9, \u20ac or \U0001f600.
std::string python_escape(char32_t character);

struct JsonStyle {
  bool ascii = false;
  bool sort_keys = false;
  std::optional<Text> indent;
  Text item_separator;
  Text key_separator;
};

Text to_json(const Value& value, const JsonStyle& style, Budget& budget);

}  // namespace graft::jinja
