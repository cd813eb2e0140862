#include "text/chat/jinja/parser/lexer.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "text/chat/jinja/printing.h"
#include "text/chat/jinja/strings.h"
#include "text/chat/jinja/unicode.h"

namespace graft::jinja {
namespace {

using enum Token::Type;

bool is_digit(char byte) { return byte >= '0' && byte <= '9'; }

bool is_name_part(char byte) {
  return is_digit(byte) || byte == '_' || (byte >= 'a' && byte <= 'z') || (byte >= 'A' && byte <= 'Z');
}

// Jinja reads every kind of line end as "\n", and drops the last one.
std::string normalize_lines(std::string_view source) {
  std::string out;
  for (size_t i = 0; i < source.size(); ++i) {
    if (!source.substr(i).starts_with("\r\n")) out += source[i] == '\r' ? '\n' : source[i];
  }
  if (out.ends_with('\n')) out.pop_back();
  return out;
}

void match_bracket(char sign, std::string& open_brackets) {
  if (const size_t kind = std::string_view("([{").find(sign); kind != kNowhere) open_brackets += ")]}"[kind];
  if (sign != ')' && sign != ']' && sign != '}') return;
  if (open_brackets.empty()) throw InputError("unexpected '{}'", sign);
  if (open_brackets.back() != sign) throw InputError("expected '{}', found '{}'", open_brackets.back(), sign);
  open_brackets.pop_back();
}

class Lexer {
 public:
  Lexer(std::string_view source, int& line) : source_(source), line_(line) {}

  std::vector<Token> run() {
    for (size_t tag = 0; (tag = find_tag()) != kNowhere;) {
      const char kind = source_[tag + 1];
      read_text_and_opening(tag);
      if (kind == '#') {
        skip_comment();
      } else if (kind == '{') {
        add(kPrintBegin);
        read_tag("}}");
      } else if (const size_t end = find_lone_word(position_, "raw"); end != kNowhere) {
        read_raw(end);
      } else {
        add(kBlockBegin);
        read_tag("%}");
      }
    }
    if (!rest().empty()) add(kText, rest());
    move_to(source_.size());
    add(kEnd);
    return std::move(tokens_);
  }

 private:
  std::string_view rest() const { return source_.substr(position_); }
  char at(size_t position) const { return position < source_.size() ? source_[position] : '\0'; }
  bool is_modifier(size_t position) const { return at(position) == '-' || at(position) == '+'; }
  void add(Token::Type type, std::string_view text = {}) { tokens_.push_back({type, std::string(text), line_}); }

  void move_to(size_t position) {
    line_ += static_cast<int>(std::count(source_.begin() + position_, source_.begin() + position, '\n'));
    position_ = position;
  }

  size_t find_tag() const {
    size_t brace = source_.find('{', position_);
    while (brace != kNowhere && at(brace + 1) != '{' && at(brace + 1) != '%' && at(brace + 1) != '#') {
      brace = source_.find('{', brace + 1);
    }
    return brace;
  }

  void read_text_and_opening(size_t tag) {
    std::string_view text = source_.substr(position_, tag - position_);
    if (at(tag + 2) == '-') {
      text = without_trailing_space(text);
    } else if (at(tag + 2) != '+' && at(tag + 1) != '{') {
      const size_t last_line = text.rfind('\n') + 1;
      const bool starts_line = last_line > 0 || position_ == 0 || source_[position_ - 1] == '\n';
      if (starts_line && is_blank(text.substr(last_line))) text = text.substr(0, last_line);
    }
    if (!text.empty()) add(kText, text);
    move_to(tag + (is_modifier(tag + 2) ? 3 : 2));
  }

  // If `closing` is next, moves past it and the white space that it trims, and returns true.
  bool read_closing(std::string_view closing, bool trims_newline) {
    const char modifier = is_modifier(position_) ? at(position_) : '\0';
    size_t end = position_ + (modifier != '\0' ? 1 : 0);
    if (!source_.substr(end).starts_with(closing) || (modifier == '+' && !trims_newline)) return false;
    end += closing.size();
    if (modifier == '-') end = skip_space(source_, end);
    if (modifier == '\0' && trims_newline && at(end) == '\n') ++end;
    move_to(end);
    return true;
  }

  void skip_comment() {
    const size_t end = source_.find("#}", position_);
    if (end == kNowhere) throw InputError("the comment is never closed");
    move_to(end > position_ && is_modifier(end - 1) ? end - 1 : end);
    read_closing("#}", true);
  }

  // If the block tag whose content starts at `position` holds only `word`, returns where its closing delimiter starts.
  size_t find_lone_word(size_t position, std::string_view word) const {
    position = skip_space(source_, position);
    if (!source_.substr(position).starts_with(word)) return kNowhere;
    position = skip_space(source_, position + word.size());
    return source_.substr(position + (is_modifier(position) ? 1 : 0)).starts_with("%}") ? position : kNowhere;
  }

  void read_raw(size_t opening_end) {
    move_to(opening_end);
    if (!read_closing("%}", false)) throw InputError("'raw' can't end in '+'");
    for (size_t tag = position_; (tag = source_.find("{%", tag)) != kNowhere; ++tag) {
      const size_t end = find_lone_word(tag + (is_modifier(tag + 2) ? 3 : 2), "endraw");
      if (end == kNowhere) continue;
      read_text_and_opening(tag);
      move_to(end);
      read_closing("%}", true);
      return;
    }
    throw InputError("'raw' has no 'endraw'");
  }

  void read_tag(std::string_view closing) {
    // The stack of closing brackets still to come. While it isn't empty, "}}" closes two dicts and not the tag.
    std::string open_brackets;
    while (true) {
      move_to(skip_space(source_, position_));
      if (rest().empty()) throw InputError("'{}' is missing", closing);
      if (const int line = line_; open_brackets.empty() && read_closing(closing, closing == "%}")) {
        tokens_.push_back({kTagEnd, std::string(closing), line});
        return;
      }
      const char first = at(position_);
      if (first == '"' || first == '\'') {
        read_string(first);
      } else if (is_digit(first)) {
        read_number();
      } else if (is_name_part(first)) {
        read(kName, std::ranges::find_if_not(rest(), is_name_part) - rest().begin());
      } else {
        match_bracket(first, open_brackets);
        read_sign();
      }
    }
  }

  void read(Token::Type type, size_t size) {
    add(type, rest().substr(0, size));
    position_ += size;
  }

  void read_sign() {
    for (const std::string_view sign : {"//", "**", "==", "!=", "<=", ">="}) {
      if (rest().starts_with(sign)) return read(kSign, 2);
    }
    if (std::string_view("+-*/%~[](){}<>=.:|,").find(at(position_)) != kNowhere) return read(kSign, 1);
    size_t size = 0;
    next_character(rest(), size);
    throw InputError("unexpected character '{}'", rest().substr(0, size));
  }

  size_t skip_digits(size_t position) const {
    while (is_digit(at(position)) || (at(position) == '_' && is_digit(at(position + 1)))) ++position;
    return position;
  }

  void read_number() {
    const size_t whole_end = skip_digits(position_);
    size_t end = whole_end;
    if (at(position_ - 1) != '.') {  // `pairs.0.1` is two indices.
      if (at(end) == '.' && is_digit(at(end + 1))) end = skip_digits(end + 1);
      const size_t exponent = end + (is_modifier(end + 1) ? 2 : 1);
      if ((at(end) == 'e' || at(end) == 'E') && is_digit(at(exponent))) end = skip_digits(exponent);
    }
    read(end == whole_end ? kInteger : kFloat, end - position_);
    std::erase(tokens_.back().text, '_');
  }

  void read_string(char quote) {
    std::string text;
    size_t position = position_ + 1;
    while (at(position) != quote) {
      if (position + 1 >= source_.size()) throw InputError("the string is never closed");
      if (source_[position] == '\\') {
        position = read_escape(position + 1, text);
      } else {
        text += source_[position++];
      }
    }
    add(kString, text);
    move_to(position + 1);
  }

  // Decodes one of Python's escapes. `position` is just after the backslash. Returns the position after the escape.
  size_t read_escape(size_t position, std::string& out) const {
    const char letter = source_[position];
    if (letter == '\n') return position + 1;
    if (const size_t index = std::string_view("\\'\"abfnrtv").find(letter); index != kNowhere) {
      out += "\\'\"\a\b\f\n\r\t\v"[index];
      return position + 1;
    }
    const bool octal = letter >= '0' && letter <= '7';
    if (octal || letter == 'x' || letter == 'u' || letter == 'U') {
      const size_t width = octal ? 3 : letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
      const std::string_view digits = source_.substr(octal ? position : position + 1, width);
      uint32_t code = 0;
      const char* end = std::from_chars(digits.begin(), digits.end(), code, octal ? 8 : 16).ptr;
      if ((!octal && end != digits.end()) || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) {
        throw InputError("the escape \\{} does not name a character", letter);
      }
      append_character(code, out);
      return end - source_.data();
    }
    if (letter == 'N') throw InputError("the escape \\N is not supported");
    if (static_cast<unsigned char>(letter) < 0x80) {
      out += '\\';
    } else {
      // Jinja escapes non-ASCII characters before it decodes a string, so a backslash before one gives its escape as
      // text.
      out += python_escape(next_character(source_, position));
    }
    return position;
  }

  std::string_view source_;
  int& line_;
  size_t position_ = 0;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source, int& line) { return Lexer(normalize_lines(source), line).run(); }

}  // namespace graft::jinja
