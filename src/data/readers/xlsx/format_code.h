// A workbook's number format, such as `#,##0.00;(#,##0.00)`, parsed as ECMA-376 describes it in part 1, 18.8.31.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace graft::data {

struct FormatToken {
  enum class Kind {
    kLiteral,
    kDigit,  // 0, # or ?: where the number has no digit, these show a zero, nothing or a space.
    kPoint,
    kComma,
    kPercent,
    kExponent,  // E+ or E-
    kSlash,
    kGeneral,
    kText,     // @
    kDate,     // A run of one of y, m, d, h and s, in lower case.
    kElapsed,  // The inside of [h], [mm] or [ss], which doesn't wrap round.
    kHalfDay,  // AM/PM or A/P
  };

  Kind kind;
  std::string text;
};

// The part of a code between semicolons.
struct FormatSection {
  std::vector<FormatToken> tokens;
  std::string comparison;  // Of a condition such as [>=100], with `bound`. Empty if there is none.
  double bound = 0;
  bool is_supported = true;  // False for other calendars and numerals, and for the reader's own date format.
  bool is_english = true;    // The language of the names of months and days.

  bool has(FormatToken::Kind kind) const;
};

// The result has at least one section.
std::vector<FormatSection> parse_format_code(std::string_view code);

// The code of a format that a workbook names only by its number. Those that follow the regional settings of whoever
// opens it get the code that says so, `[$-x-sysdate]`.
std::string_view builtin_format_code(int64_t id);

}  // namespace graft::data
