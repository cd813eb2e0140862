#include "text/grammar/numbers.h"

#include <array>
#include <charconv>
#include <cmath>

#include "text/grammar/regex_automaton.h"

namespace graft::text {
namespace {

constexpr std::string_view kNumberAlphabet = "-.0123456789";

// A number's decimal digits. A double gives the shortest ones that read back as it.
struct Decimal {
  explicit Decimal(const Json& number) {
    std::string text = number.dump();
    if (number.is_number_float()) {
      std::array<char, 400> buffer{};
      text = {buffer.data(),
              std::to_chars(buffer.begin(), buffer.end(), number.get<double>(), std::chars_format::fixed).ptr};
    }
    sign = number == 0 ? 0 : number > 0 ? 1 : -1;
    if (text.starts_with('-')) text.erase(0, 1);
    whole = text.substr(0, text.find('.'));
    fraction = text.substr(std::min(whole.size() + 1, text.size()));
  }

  int sign = 0;
  std::string whole, fraction;
};

// A reader rounds a reply's digits to a double, so an exclusive bound must be cleared by a whole step of that type.
Json inclusive_value(const JsonSchema::Bound& bound, bool integers_only) {
  if (!bound.is_exclusive) return bound.value;
  const auto value = bound.value.get<double>();
  if (integers_only && bound.value.is_number_integer() && std::abs(value) < 9e18)
    return bound.value.get<int64_t>() + (bound.is_lower ? 1 : -1);
  const double next = std::nextafter(value, bound.is_lower ? INFINITY : -INFINITY);
  return std::isfinite(next) ? next : value;
}

// Compares the digits with the bound's as they come. It takes them to be a valid number.
Automaton within(const Decimal& bound, bool is_lower, Budget& budget) {
  struct Key {
    bool is_negative = false, in_fraction = false;
    size_t digits = 0;  // Those of the current part, up to one more than the bound has.
    int order = 0;      // How the magnitude so far compares with the bound's.

    auto operator<=>(const Key&) const = default;
  };
  const auto after_whole_part = [&](const Key& key) {
    const int order = key.digits == bound.whole.size() ? key.order : key.digits > bound.whole.size() ? 1 : -1;
    return key.in_fraction ? key : Key{key.is_negative, true, 0, order};
  };
  const auto step = [&](Key key, char letter) -> std::optional<Key> {
    if (letter == '-') return key == Key() ? std::optional(Key{.is_negative = true}) : std::nullopt;
    if (letter == '.') return after_whole_part(key);
    const std::string& digits = key.in_fraction ? bound.fraction : bound.whole;
    const char other = key.digits < digits.size() ? digits[key.digits] : '0';
    if (key.order == 0) key.order = letter == other ? 0 : letter > other ? 1 : -1;
    key.digits = key.in_fraction && key.order != 0 ? 0 : std::min(key.digits + 1, digits.size() + 1);
    return key;
  };
  const auto accepts = [&](const Key& last) {
    const Key key = after_whole_part(last);
    const int magnitude = key.order == 0 && key.digits < bound.fraction.size() ? -1 : key.order;
    const int sign = key.is_negative ? -1 : 1;
    const int order = bound.sign == -sign ? sign : sign * magnitude;
    return is_lower ? order >= 0 : order <= 0;
  };
  return Automaton::explore(Key(), kNumberAlphabet, step, accepts, budget);
}

// With a divisor of m / 10^k, a multiple has at most k decimals that aren't 0, and 10^k times it is a multiple of m.
Automaton multiples_of(const Decimal& divisor, Budget& budget) {
  const double digits = std::strtod((divisor.whole + divisor.fraction).c_str(), nullptr);
  if (digits > 1e5) throw InputError(R"(has a "multipleOf" with too many digits to enforce)");
  const auto modulus = static_cast<int64_t>(digits);
  const auto places = static_cast<int>(divisor.fraction.size());
  using Key = std::pair<int64_t, int>;  // The remainder, and the decimals that have been read, or -1.
  const auto step = [&](Key key, char letter) -> std::optional<Key> {
    if (letter == '-' || letter == '.') return Key(key.first, letter == '.' ? 0 : key.second);
    if (key.second == places) return letter == '0' ? std::optional(key) : std::nullopt;
    return Key((key.first * 10 + (letter - '0')) % modulus, key.second < 0 ? -1 : key.second + 1);
  };
  const auto accepts = [&](Key key) {
    for (int place = std::max(key.second, 0); place < places; ++place) key.first = key.first * 10 % modulus;
    return key.first == 0;
  };
  return Automaton::explore(Key(0, -1), kNumberAlphabet, step, accepts, budget);
}

}  // namespace

Automaton number_automaton(bool integers_only, const std::vector<JsonSchema::Bound>& bounds,
                           const std::vector<Json>& divisors, Budget& budget) {
  std::string pattern = "-?(?:0|[1-9][0-9]*)";
  if (!integers_only) pattern += R"((?:\.[0-9]+)?)";
  if (!integers_only && bounds.empty() && divisors.empty()) pattern += "(?:[eE][-+]?[0-9]{1,2})?";
  Automaton numbers = regex_automaton(pattern, RegexMatch::kWhole, budget);
  for (const JsonSchema::Bound& bound : bounds)
    numbers =
        numbers.intersected(within(Decimal(inclusive_value(bound, integers_only)), bound.is_lower, budget), budget);
  for (const Json& divisor : divisors) numbers = numbers.intersected(multiples_of(Decimal(divisor), budget), budget);
  return numbers;
}

}  // namespace graft::text
