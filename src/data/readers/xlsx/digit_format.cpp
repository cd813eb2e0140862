// Shows a number in a format of digits: `#,##0.00`, `00000`, `0.0%`, `0.00E+00`, `# ?/?` or `General`.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "data/readers/xlsx/cell_format.h"

namespace graft::data {
namespace {

using Tokens = std::span<const FormatToken>;
using TokenKind = FormatToken::Kind;

bool is_placeholder(const FormatToken& token) { return token.kind == TokenKind::kDigit; }

int count_tokens(Tokens tokens, TokenKind kind) { return std::ranges::count(tokens, kind, &FormatToken::kind); }

// Returns the size if there is no such token.
size_t find_token(Tokens tokens, TokenKind kind) {
  return std::ranges::find(tokens, kind, &FormatToken::kind) - tokens.begin();
}

// What a placeholder shows where the number has no digit for it.
std::string_view filler_of(const FormatToken& token) { return token.text == "0" ? "0" : token.text == "?" ? " " : ""; }

// A spreadsheet shows 15 significant digits, and rounds those, not the binary value: 1.005 becomes 1.01.
class Decimal {
 public:
  struct Rounded {
    std::string whole;  // Empty for zero.
    std::string fraction;
  };

  explicit Decimal(double value) {
    const std::string text = fmt::format("{:.14e}", value);  // "1.23450000000000e+03"
    digits_ = text[0] + text.substr(2, 14);
    exponent_ = std::stoi(text.substr(17));
  }

  int exponent() const { return exponent_; }

  // The value times 10^shift, to `places` decimal places. A half is rounded up.
  Rounded round(int shift, int places) const {
    const int kept = exponent_ + 1 + shift + places;
    std::string digits = "0" + digits_;  // The leading zero makes room for a carry.
    digits.resize(1 + std::max(kept, 0), '0');
    if (kept >= 0 && kept < std::ssize(digits_) && digits_[kept] >= '5') {
      const size_t raised = digits.find_last_not_of('9');
      ++digits[raised];
      std::fill(digits.begin() + raised + 1, digits.end(), '0');
    }
    digits.erase(0, digits.find_first_not_of('0'));
    if (std::ssize(digits) < places) digits.insert(0, places - digits.size(), '0');
    return {digits.substr(0, digits.size() - places), digits.substr(digits.size() - places)};
  }

 private:
  std::string digits_;
  int exponent_ = 0;
};

// Shows all 15 digits, as the formula bar does, because how many a General cell shows depends on the column's width.
std::string general_text(double value) {
  if (value != 0 && (value < 1e-9 || value >= 1e21)) return fmt::format("{:.15G}", value);
  const Decimal decimal(value);
  auto [whole, fraction] = decimal.round(0, std::max(14 - decimal.exponent(), 0));
  fraction.erase(fraction.find_last_not_of('0') + 1);
  return (whole.empty() ? "0" : whole) + (fraction.empty() ? "" : "." + fraction);
}

// A comma between placeholders groups the thousands, one just after the last divides by 1,000, and any other is text.
struct Commas {
  std::vector<FormatToken> other_tokens;
  bool groups = false;
  int divisions = 0;

  explicit Commas(Tokens tokens) {
    for (size_t at = 0; at < tokens.size(); ++at) {
      if (tokens[at].kind != TokenKind::kComma || other_tokens.empty() || !is_placeholder(other_tokens.back())) {
        other_tokens.push_back(tokens[at]);
      } else if (at + 1 < tokens.size() && is_placeholder(tokens[at + 1])) {
        groups = true;
      } else {
        ++divisions;
      }
    }
  }
};

// Fills the placeholders from the right. The first takes all the digits that are left.
std::string fill_whole_part(Tokens tokens, std::string_view digits, bool groups) {
  std::string reversed;
  int placed = 0;
  const auto place = [&](char digit) {
    if (groups && placed > 0 && placed % 3 == 0) reversed += ',';
    reversed += digit;
    ++placed;
  };
  const size_t first = find_token(tokens, TokenKind::kDigit);
  if (first == tokens.size()) std::for_each(digits.rbegin(), digits.rend(), place);
  for (size_t at = tokens.size(); at-- > 0;) {
    const FormatToken& token = tokens[at];
    if (!is_placeholder(token)) {
      reversed.append(token.text.rbegin(), token.text.rend());
    } else if (placed < std::ssize(digits)) {
      const auto next = digits.rbegin() + placed;
      std::for_each(next, at == first ? digits.rend() : next + 1, place);
    } else if (token.text == "0") {
      place('0');
    } else {
      reversed += filler_of(token);
    }
  }
  return {reversed.rbegin(), reversed.rend()};
}

// Fills the placeholders from the left. Zeros at the end are shown only by `0`.
std::string fill_fraction_part(Tokens tokens, std::string_view digits) {
  digits = digits.substr(0, digits.find_last_not_of('0') + 1);
  std::string shown;
  size_t placed = 0;
  for (const FormatToken& token : tokens) {
    if (is_placeholder(token)) {
      shown += placed < digits.size() ? digits.substr(placed++, 1) : filler_of(token);
    } else {
      shown += token.text;
    }
  }
  return shown;
}

std::string show_fixed(Tokens tokens, const Decimal& value, int shift, bool groups) {
  const size_t point = find_token(tokens, TokenKind::kPoint);
  const auto [whole, fraction] = value.round(shift, count_tokens(tokens.subspan(point), TokenKind::kDigit));
  return fill_whole_part(tokens.first(point), whole, groups) + fill_fraction_part(tokens.subspan(point), fraction);
}

// With several placeholders before the point, as in `##0.0E+0`, the exponent is a multiple of their count.
std::optional<std::string> show_scientific(Tokens tokens, const Decimal& value) {
  const size_t letter = find_token(tokens, TokenKind::kExponent);
  const Tokens mantissa = tokens.first(letter);
  const int step = count_tokens(mantissa.first(find_token(mantissa, TokenKind::kPoint)), TokenKind::kDigit);
  if (step == 0 || (step > 1 && mantissa[find_token(mantissa, TokenKind::kDigit)].text != "#")) return std::nullopt;
  int exponent = static_cast<int>(std::floor(static_cast<double>(value.exponent()) / step)) * step;
  const int places = count_tokens(mantissa, TokenKind::kDigit) - step;
  if (std::ssize(value.round(-exponent, places).whole) > step) exponent += step;  // 9.99 was rounded to 10.0.
  const std::string& mark = tokens[letter].text;
  const std::string_view sign = exponent < 0 ? "-" : mark.ends_with('+') ? "+" : "";
  return fmt::format("{}{}{}{}", show_fixed(mantissa, value, -exponent, /*groups=*/false), mark[0], sign,
                     fill_whole_part(tokens.subspan(letter + 1), std::to_string(std::abs(exponent)), /*groups=*/false));
}

// Formats by `# ?/?` or `# ?/8`, but only a value that is exactly such a fraction, because spreadsheets approximate
// other values in different ways.
std::optional<std::string> show_fraction(Tokens tokens, double value) {
  constexpr size_t kMostDigits = 3;
  std::string code;
  for (const FormatToken& token : tokens) code += token.text;
  const size_t slash = code.find('/');
  const std::string below = code.substr(slash + 1);
  const bool is_mixed = code.starts_with("# ");
  const bool is_fixed = below.find_first_not_of("0123456789") == std::string::npos;
  if (below.empty() || below.size() > kMostDigits || code.find_first_not_of("?#", is_mixed ? 2 : 0) != slash ||
      (!is_fixed && below.find_first_not_of("?#") != std::string::npos) || value > 1e9) {
    return std::nullopt;
  }
  const int64_t largest = is_fixed ? std::stoi(below) : std::llround(std::pow(10, below.size())) - 1;
  for (int64_t denominator = is_fixed ? std::max<int64_t>(largest, 1) : 1; denominator <= largest; ++denominator) {
    const int64_t parts = std::llround(value * denominator);
    if (std::abs(value * denominator - parts) > 1e-9) continue;
    if (!is_mixed || (parts > 0 && parts < denominator)) return fmt::format("{}/{}", parts, denominator);
    if (parts % denominator == 0) return std::to_string(parts / denominator);
    return fmt::format("{} {}/{}", parts / denominator, parts % denominator, denominator);
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> format_digits(const FormatSection& section, double value) {
  if (!section.has(TokenKind::kDigit)) {
    std::string shown;
    for (const FormatToken& token : section.tokens) {
      shown += token.kind == TokenKind::kGeneral ? general_text(value) : token.text;
    }
    return shown;
  }
  if (section.has(TokenKind::kGeneral)) return std::nullopt;
  if (section.has(TokenKind::kSlash)) return show_fraction(section.tokens, value);
  const Commas commas(section.tokens);
  const int shift = 2 * count_tokens(section.tokens, TokenKind::kPercent) - 3 * commas.divisions;
  if (!section.has(TokenKind::kExponent)) return show_fixed(commas.other_tokens, Decimal(value), shift, commas.groups);
  return shift == 0 ? show_scientific(commas.other_tokens, Decimal(value)) : std::nullopt;
}

}  // namespace graft::data
