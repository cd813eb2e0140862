#include "text/chat/jinja/printing.h"

#include <cmath>

#include "base/error.h"
#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/unicode.h"

namespace graft::jinja {
namespace {

// fmt and Python both print the shortest digits that round-trip, and switch to an exponent at the same magnitudes.
std::string float_repr(double number) {
  if (std::isnan(number)) return "nan";
  std::string digits = fmt::format("{}", number);
  if (digits.find_first_not_of("-0123456789") == std::string::npos) digits += ".0";
  return digits;
}

// If `character` is one of `characters`, returns the matching one of `letters`, to follow a backslash. Otherwise 0.
char escape_letter(char32_t character, std::string_view characters, std::string_view letters) {
  const size_t index = character < 0x80 ? characters.find(static_cast<char>(character)) : std::string_view::npos;
  return index == std::string_view::npos ? '\0' : letters[index];
}

template <char32_t kQuote>
void escape_for_repr(std::string_view text, std::string& out) {
  for (size_t position = 0; position < text.size();) {
    const char32_t character = next_character(text, position);
    if (const char letter = character == kQuote ? char{kQuote} : escape_letter(character, "\\\n\r\t", "\\nrt")) {
      out += {'\\', letter};
    } else if (is_printable(character)) {
      append_character(character, out);
    } else {
      out += python_escape(character);
    }
  }
}

template <bool kAscii>
void escape_for_json(std::string_view text, std::string& out) {
  for (size_t position = 0; position < text.size();) {
    const auto byte = static_cast<unsigned char>(text[position]);
    if (byte >= 0x20 && byte != '"' && byte != '\\' && (!kAscii || byte < 0x7F)) {
      out += text[position++];
    } else if (const char letter = escape_letter(byte, "\"\\\n\r\t\b\f", "\"\\nrtbf")) {
      out += {'\\', letter};
      ++position;
    } else if (const uint32_t code = next_character(text, position); code < 0x10000) {
      out += fmt::format("\\u{:04x}", code);
    } else {
      out += fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + ((code - 0x10000) >> 10), 0xDC00 + (code & 0x3FF));
    }
  }
}

void escape_for_html(std::string_view text, std::string& out) {
  for (const char byte : text) {
    if (byte == '&') {
      out += "&amp;";
    } else if (byte == '<' || byte == '>') {
      out += byte == '<' ? "&lt;" : "&gt;";
    } else if (byte == '"' || byte == '\'') {
      out += byte == '"' ? "&#34;" : "&#39;";
    } else {
      out += byte;
    }
  }
}

void append_string_repr(const Value& value, Text& out) {
  const std::string_view text = value.view();
  const bool double_quotes = text.find('\'') != std::string_view::npos && text.find('"') == std::string_view::npos;
  if (value.is_markup()) out.append("Markup(");
  out.append(double_quotes ? "\"" : "'");
  out.append_escaped(value.as_text(), double_quotes ? escape_for_repr<'"'> : escape_for_repr<'\''>);
  out.append(double_quotes ? "\"" : "'");
  if (value.is_markup()) out.append(")");
}

void append_items(std::string_view open, const Items& items, std::string_view close, Text& out) {
  out.append(open);
  for (const Value& item : items) {
    if (&item != items.data()) out.append(", ");
    append_repr(item, out);
  }
  out.append(close);
}

void append_entries(const Entries& entries, Text& out) {
  out.append("{");
  for (const auto& entry : entries) {
    if (&entry != entries.data()) out.append(", ");
    append_repr(entry.first, out);
    out.append(": ");
    append_repr(entry.second, out);
  }
  out.append("}");
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, Budget& budget, Text& out) : style_(style), budget_(budget), out_(out) {}

  void write(const Value& value, int level) {
    budget_.spend(1);
    if (value.is(Kind::kString)) {
      out_.append("\"");
      out_.append_escaped(value.as_text(), style_.ascii ? escape_for_json<true> : escape_for_json<false>);
      out_.append("\"");
    } else if (value.is(Kind::kList) || value.is(Kind::kTuple)) {
      const Items& items = value.items();
      write_each("[", items.size(), "]", level, [&](size_t i) { write(items[i], level + 1); });
    } else if (value.is(Kind::kDict)) {
      write_object(value, level);
    } else {
      out_.append(scalar(value));
    }
  }

 private:
  static std::string scalar(const Value& value) {
    if (value.is(Kind::kNone)) return "null";
    if (value.is(Kind::kBool)) return value.truth() ? "true" : "false";
    if (value.is(Kind::kInt)) return std::to_string(value.as_integer());
    if (!value.is(Kind::kFloat)) value.refuse("a value that JSON can hold");
    const double number = value.as_real();
    if (std::isinf(number)) return number > 0 ? "Infinity" : "-Infinity";
    return std::isnan(number) ? "NaN" : float_repr(number);
  }

  void write_object(const Value& dict, int level) {
    const Entries& entries = dict.entries();
    std::vector<size_t> order;
    if (style_.sort_keys) order = sorted_order(iterate(dict, budget_).items(), false, budget_);
    write_each("{", entries.size(), "}", level, [&](size_t i) {
      const auto& [key, value] = entries[style_.sort_keys ? order[i] : i];
      write(key.is(Kind::kString) ? key : Value::string(scalar(key)), level);
      out_.append(style_.key_separator);
      write(value, level + 1);
    });
  }

  template <class WriteOne>
  void write_each(std::string_view open, size_t count, std::string_view close, int level, WriteOne write_one) {
    out_.append(open);
    for (size_t i = 0; i < count; ++i) {
      if (i > 0) out_.append(style_.item_separator);
      break_line(level + 1);
      write_one(i);
    }
    if (count > 0) break_line(level);
    out_.append(close);
  }

  void break_line(int level) {
    if (!style_.indent) return;
    budget_.spend(level);
    out_.append("\n");
    for (int i = 0; i < level; ++i) out_.append(*style_.indent);
  }

  const JsonStyle& style_;
  Budget& budget_;
  Text& out_;
};

}  // namespace

void append_str(const Value& value, Text& out) {
  if (value.is(Kind::kString)) {
    out.append(value.as_text());
  } else if (!value.is(Kind::kUndefined)) {
    append_repr(value, out);
  }
}

void append_repr(const Value& value, Text& out) {
  switch (value.kind()) {
    case Kind::kUndefined:
      return out.append("Undefined");
    case Kind::kNone:
      return out.append("None");
    case Kind::kBool:
      return out.append(value.truth() ? "True" : "False");
    case Kind::kInt:
      return out.append(std::to_string(value.as_integer()));
    case Kind::kFloat:
      return out.append(float_repr(value.as_real()));
    case Kind::kString:
      return append_string_repr(value, out);
    case Kind::kList:
      return append_items("[", value.items(), "]", out);
    case Kind::kTuple:
      return append_items("(", value.items(), value.items().size() == 1 ? ",)" : ")", out);
    case Kind::kDictKeys:
    case Kind::kDictValues:
    case Kind::kDictItems:
      out.append(value.type_name());
      return append_items("([", value.items(), "])", out);
    case Kind::kDict:
      return append_entries(value.entries(), out);
    default:
      throw InputError("printing a {} is not supported", value.type_name());
  }
}

Value to_str(const Value& value, Budget& budget) {
  if (value.is(Kind::kString)) return value;
  Text text;
  append_str(value, text);
  budget.spend(text.size());  // Printing is far slower than copying, so each byte costs a step.
  return Value(std::move(text));
}

Value escape_html(const Value& value, Budget& budget) {
  if (value.is_markup()) return value;
  Text text;
  text.append_escaped(to_str(value, budget).as_text(), escape_for_html);
  return Value::markup(std::move(text));
}

std::string python_escape(char32_t character) {
  const uint32_t code = character;
  if (code < 0x100) return fmt::format("\\x{:02x}", code);
  return code < 0x10000 ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
}

Text to_json(const Value& value, const JsonStyle& style, Budget& budget) {
  Text text;
  JsonWriter(style, budget, text).write(value, 0);
  return text;
}

}  // namespace graft::jinja
