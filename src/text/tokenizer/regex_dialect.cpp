#include "text/tokenizer/regex_dialect.h"

#include <cctype>

#include "base/error.h"

namespace graft::text {
namespace {

// Oniguruma's \s and \w, written out. PCRE2's \s also matches U+180E, and its \w has different marks and numbers.
constexpr std::string_view kSpace =
    R"(\t-\r \x85\xA0\x{1680}\x{2000}-\x{200A}\x{2028}\x{2029}\x{202F}\x{205F}\x{3000})";
constexpr std::string_view kWord = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc})";
// Oniguruma counts Latin-1's superscripts and fractions as \w, but not as [\w].
constexpr std::string_view kLatinNumbers = R"(\xB2\xB3\xB9\xBC-\xBE)";

class Translator {
 public:
  Translator(std::string_view pattern, bool (*compiles)(const std::string&)) : rest_(pattern), compiles_(compiles) {}

  std::string run() {
    if (rest_.starts_with("(?i)")) copy(4);
    while (!rest_.empty()) {
      if (rest_[0] == '\\' && rest_.size() > 1) {
        escape();
      } else if (rest_[0] == '[') {
        open_class();
      } else if (class_depth_ > 0) {
        if (rest_.starts_with("&&")) refuse(2);
        const bool closes_inner = rest_[0] == ']' && --class_depth_ > 0;
        closes_inner ? replace(1, "") : copy(1);
      } else if (rest_.starts_with("(?") || rest_.starts_with("(*")) {
        open_group();
      } else if (rest_[0] == '{') {
        interval();
      } else {
        copy(1);
      }
    }
    return result_;
  }

 private:
  void escape() {
    const char letter = rest_[1];
    const bool in_class = class_depth_ > 0;
    const std::string_view negation = std::isupper(static_cast<unsigned char>(letter)) != 0 ? "^" : "";
    switch (letter) {
      case 's':
      case 'S':
        if (in_class) return replace(2, letter == 's' ? kSpace : R"(\P{White_Space})");
        return replace(2, fmt::format("[{}{}]", negation, kSpace));
      case 'w':
      case 'W':
        if (in_class) return letter == 'w' ? replace(2, kWord) : refuse(2);
        return replace(2, fmt::format("[{}{}{}]", negation, kWord, kLatinNumbers));
      case 'p':
      case 'P':
        return property();
      case 'u':
        return replace(6, fmt::format(R"(\x{{{}}})", rest_.substr(2, 4)));
      case 'v':
        return replace(2, R"(\x0B)");
      case 'x':  // To Oniguruma, \x80 and above are bytes and not characters.
        if (rest_.starts_with("\\x{")) return copy(braces_size());
        return rest_.size() > 3 && rest_[2] < '8' ? copy(4) : refuse(4);
      default:
        const bool is_literal = std::isalnum(static_cast<unsigned char>(letter)) == 0;
        return is_literal || std::string_view("adDefnrtAzZ").find(letter) != std::string_view::npos ? copy(2)
                                                                                                    : refuse(2);
    }
  }

  // A bare script name means Script to Oniguruma, and Script_Extensions to PCRE2.
  void property() {
    const size_t size = braces_size();
    if (size < 5 || rest_[2] != '{') refuse(3);
    const bool caret = rest_[3] == '^';
    const std::string_view name = rest_.substr(0, size - 1).substr(caret ? 4 : 3);
    const std::string script = fmt::format(R"(\{}{{{}sc={}}})", rest_[1], caret ? "^" : "", name);
    compiles_(script) ? replace(size, script) : copy(size);
  }

  // A nested character class is a union, so its brackets are dropped.
  void open_class() {
    if (class_depth_++ == 0) {
      copy(rest_.starts_with("[^") ? 2 : 1);
    } else {
      if (rest_.starts_with("[^") || rest_.starts_with("[:") || rest_.starts_with("[-")) refuse(2);
      replace(1, "");
    }
    if (rest_.starts_with(']')) replace(1, R"(\])");
  }

  void open_group() {
    for (const std::string_view opening : {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"}) {
      if (rest_.starts_with(opening)) return copy(opening.size());
    }
    refuse(4);
  }

  // Oniguruma reads {n,m}+ and {n}? as a second repetition, PCRE2 as a possessive or lazy one.
  void interval() {
    const size_t end = rest_.find_first_not_of("0123456789,", 1);
    if (end != std::string_view::npos && end > 1) {
      const bool is_exact = rest_.find(',') > end;
      if (rest_.substr(end, 2) == "}+" || (is_exact && rest_.substr(end, 2) == "}?")) refuse(end + 2);
    }
    copy(1);
  }

  size_t braces_size() const {
    const size_t close = rest_.find('}');
    if (close == std::string_view::npos) refuse(3);
    return close + 1;
  }

  void copy(size_t size) { replace(size, rest_.substr(0, size)); }

  void replace(size_t size, std::string_view text) {
    if (size > rest_.size()) refuse(size);
    result_ += text;
    rest_.remove_prefix(size);
  }

  [[noreturn]] void refuse(size_t size) const {
    throw InputError("'{}' is not supported in a regular expression; write the pattern without it",
                     rest_.substr(0, size));
  }

  std::string_view rest_;
  bool (*compiles_)(const std::string&);
  std::string result_;
  int class_depth_ = 0;
};

}  // namespace

std::string to_pcre2(std::string_view pattern, bool (*compiles)(const std::string&)) {
  return Translator(pattern, compiles).run();
}

}  // namespace graft::text
