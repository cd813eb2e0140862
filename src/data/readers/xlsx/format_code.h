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
  std::string comparison;  // The ">=" of a condition such as [>=100], whose number is `bound`, or empty.
  double bound = 0;
  bool is_supported = true;  // This is false for other calendars and numerals, and for the system date format.
  bool is_english = true;    // Whether the names of months and days are in English.

  bool has(FormatToken::Kind kind) const;
};

// The result has at least one section.
std::vector<FormatSection> parse_format_code(std::string_view code);

// Returns the code of a built-in format, which a workbook names only by its number. A format that depends on the
// viewer's regional settings gets the code of the system date format, `[$-x-sysdate]`.
std::string_view builtin_format_code(int64_t id);

}  // namespace graft::data
