#include "data/readers/xlsx/format_code.h"

#include <algorithm>
#include <charconv>
#include <map>

#include "data/names.h"
#include "text/tokenizer/unicode.h"

namespace graft::data {
namespace {

class FormatCodeParser {
 public:
  explicit FormatCodeParser(std::string_view code) : rest_(code) {}

  std::vector<FormatSection> parse() && {
    while (!rest_.empty()) read_token();
    return std::move(sections_);
  }

 private:
  using Kind = FormatToken::Kind;

  void read_token() {
    const char letter = lower(rest_[0]);
    if (letter == ';') {
      take(1);
      sections_.emplace_back();
    } else if (letter == '"') {
      add(Kind::kLiteral, take_enclosed('"'));
    } else if (letter == '[') {
      read_bracket(take_enclosed(']'));
    } else if (is_among(letter, "\\_*")) {
      // A backslash escapes the next character, `_` makes a space as wide as it, and `*` repeats it to fill the cell.
      take(1);
      const std::string_view next = take(rest_.empty() ? 0 : text::char_size(rest_[0]));
      if (letter != '*') add(Kind::kLiteral, letter == '_' ? " " : next);
    } else if (opens_with("general")) {
      add(Kind::kGeneral, take(7));
    } else if (opens_with("am/pm") || opens_with("a/p")) {
      add(Kind::kHalfDay, take(opens_with("a/p") ? 3 : 5));
    } else if (opens_with("e+") || opens_with("e-")) {
      add(Kind::kExponent, take(2));
    } else if (is_among(letter, "ymdhs")) {
      const auto end = std::ranges::find_if(rest_, [&](char other) { return lower(other) != letter; });
      add(Kind::kDate, std::string(take(end - rest_.begin()).size(), letter));
    } else {
      // These letters stand for eras, Buddhist years and local names of days.
      if (is_among(letter, "begn") || opens_with("aaa")) sections_.back().is_supported = false;
      add(kind_of_sign(letter), take(1));
    }
  }

  static Kind kind_of_sign(char sign) {
    if (is_among(sign, "0#?")) return Kind::kDigit;
    if (sign == '.') return Kind::kPoint;
    if (sign == ',') return Kind::kComma;
    if (sign == '%') return Kind::kPercent;
    if (sign == '/') return Kind::kSlash;
    return sign == '@' ? Kind::kText : Kind::kLiteral;
  }

  void read_bracket(std::string_view inside) {
    FormatSection& section = sections_.back();
    if (inside.starts_with('$')) {
      const size_t dash = std::min(inside.find('-'), inside.size());
      add(Kind::kLiteral, inside.substr(1, dash - 1));  // A currency's symbol.
      if (dash < inside.size()) read_locale(inside.substr(dash + 1));
    } else if (is_one_of(inside, {"h", "hh", "m", "mm", "s", "ss"})) {
      add(Kind::kElapsed, std::string(inside.size(), lower(inside[0])));
    } else if (const size_t size = inside.find_first_not_of("<=>"); size > 0 && size != std::string_view::npos) {
      section.comparison = inside.substr(0, size);
      const char* end = inside.data() + inside.size();
      section.is_supported &= std::from_chars(inside.data() + size, end, section.bound).ptr == end;
    } else {
      section.is_supported &=
          same_name(inside.substr(0, 5), "color") ||
          is_one_of(inside, {"black", "blue", "cyan", "green", "magenta", "red", "white", "yellow"});
    }
  }

  // `locale` is a language tag, or a Windows locale number in hexadecimal, whose upper half chooses a calendar and
  // numerals.
  void read_locale(std::string_view locale) {
    constexpr uint32_t kLanguageBits = 0x3FF;
    constexpr uint32_t kEnglish = 9;
    constexpr uint32_t kSystemTime = 0xF400;
    constexpr uint32_t kSystemDate = 0xF800;
    constexpr uint32_t kLastGregorian = 0x1FFFF;
    FormatSection& section = sections_.back();
    uint32_t number = 0;
    const char* end = std::to_address(locale.end());
    if (std::from_chars(std::to_address(locale.begin()), end, number, 16).ptr == end) {
      section.is_english = (number & kLanguageBits) == kEnglish;
      section.is_supported &= number != kSystemTime && number != kSystemDate && number <= kLastGregorian;
    } else {
      section.is_english = same_name(locale.substr(0, locale.find('-')), "en");
      section.is_supported &= !same_name(locale.substr(0, 5), "x-sys") && locale.find(',') == std::string_view::npos;
    }
  }

  static bool is_among(char letter, std::string_view letters) { return letters.find(letter) != std::string_view::npos; }
  bool opens_with(std::string_view word) const { return same_name(rest_.substr(0, word.size()), word); }

  std::string_view take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  // Returns the text between the opening character and `close`.
  std::string_view take_enclosed(char close) {
    take(1);
    const std::string_view inside = take(rest_.find(close));
    take(1);
    return inside;
  }

  void add(Kind kind, std::string_view text) { sections_.back().tokens.push_back({kind, std::string(text)}); }

  std::string_view rest_;
  std::vector<FormatSection> sections_{1};
};

}  // namespace

bool FormatSection::has(FormatToken::Kind kind) const {
  return std::ranges::find(tokens, kind, &FormatToken::kind) != tokens.end();
}

std::vector<FormatSection> parse_format_code(std::string_view code) {
  constexpr size_t kLongestCode = 1024;  // Excel allows 255 characters.
  if (code.size() > kLongestCode) return {{.is_supported = false}};
  return FormatCodeParser(code.empty() ? "General" : code).parse();
}

std::string_view builtin_format_code(int64_t id) {
  static const std::map<int64_t, std::string_view> kCodes = {
      {0, "General"},
      {1, "0"},
      {2, "0.00"},
      {3, "#,##0"},
      {4, "#,##0.00"},
      {5, "$#,##0_);($#,##0)"},
      {6, "$#,##0_);[Red]($#,##0)"},
      {7, "$#,##0.00_);($#,##0.00)"},
      {8, "$#,##0.00_);[Red]($#,##0.00)"},
      {9, "0%"},
      {10, "0.00%"},
      {11, "0.00E+00"},
      {12, "# ?/?"},
      {13, R"(# ??/??)"},
      {15, "d-mmm-yy"},
      {16, "d-mmm"},
      {17, "mmm-yy"},
      {18, "h:mm AM/PM"},
      {19, "h:mm:ss AM/PM"},
      {20, "h:mm"},
      {21, "h:mm:ss"},
      {37, "#,##0_);(#,##0)"},
      {38, "#,##0_);[Red](#,##0)"},
      {39, "#,##0.00_);(#,##0.00)"},
      {40, "#,##0.00_);[Red](#,##0.00)"},
      {41, R"x(_(* #,##0_);_(* (#,##0);_(* "-"_);_(@_))x"},
      {42, R"x(_($* #,##0_);_($* (#,##0);_($* "-"_);_(@_))x"},
      {43, R"x(_(* #,##0.00_);_(* (#,##0.00);_(* "-"??_);_(@_))x"},
      {44, R"x(_($* #,##0.00_);_($* (#,##0.00);_($* "-"??_);_(@_))x"},
      {45, "mm:ss"},
      {46, "[h]:mm:ss"},
      {47, "mm:ss.0"},
      {48, "##0.0E+0"},
      {49, "@"}};
  const auto found = kCodes.find(id);
  return found == kCodes.end() ? "[$-x-sysdate]" : found->second;
}

}  // namespace graft::data
