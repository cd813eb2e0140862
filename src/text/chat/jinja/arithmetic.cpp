// The operators + - * / // % ** and ~, with Python's semantics.
#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/printing.h"
#include "text/chat/jinja/strings.h"

namespace graft::jinja {
namespace {

[[noreturn]] void overflow() { throw InputError("integers beyond 64 bits are not supported"); }

int64_t multiply(int64_t left, int64_t right) {
  int64_t product = 0;
  if (__builtin_mul_overflow(left, right, &product)) overflow();
  return product;
}

int64_t power(int64_t base, int64_t exponent) {
  int64_t result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) result = multiply(result, base);
    if (exponent > 1) base = multiply(base, base);
  }
  return result;
}

// Python's division rounds down, so a remainder has the divisor's sign.
int64_t calculate_integers(Operator op, int64_t left, int64_t right) {
  int64_t result = 0;
  switch (op) {
    case Operator::kAdd:
      if (__builtin_add_overflow(left, right, &result)) overflow();
      return result;
    case Operator::kSubtract:
      if (__builtin_sub_overflow(left, right, &result)) overflow();
      return result;
    case Operator::kMultiply:
      return multiply(left, right);
    case Operator::kPower:
      return power(left, right);
    default:
      if (right == -1) return op == Operator::kModulo ? 0 : multiply(left, -1);
      const bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
      if (op == Operator::kModulo) return left % right + (rounded_up ? right : 0);
      return left / right - (rounded_up ? 1 : 0);
  }
}

double calculate_reals(Operator op, double left, double right) {
  switch (op) {
    case Operator::kAdd:
      return left + right;
    case Operator::kSubtract:
      return left - right;
    case Operator::kMultiply:
      return left * right;
    case Operator::kDivide:
      return left / right;
    case Operator::kPower:
      if (const double result = std::pow(left, right); std::isfinite(result)) return result;
      throw InputError("{} to the power {} is not a finite real number", left, right);
    default:
      const double rest = std::fmod(left, right);
      const bool rounded_up = rest != 0 && (rest < 0) != (right < 0);
      if (op == Operator::kModulo) return std::copysign(rest + (rounded_up ? right : 0), right);
      return std::copysign(std::round((left - rest) / right) - (rounded_up ? 1 : 0), left / right);
  }
}

Value calculate_numbers(Operator op, const Value& left, const Value& right) {
  const bool divides = op == Operator::kDivide || op == Operator::kFloorDivide || op == Operator::kModulo;
  if (divides && !right.truth()) throw InputError("division by zero");
  const bool fractional = op == Operator::kDivide || (op == Operator::kPower && right.as_real() < 0);
  if (left.is_integral() && right.is_integral() && !fractional) {
    return Value::integer(calculate_integers(op, left.as_integer(), right.as_integer()));
  }
  return Value::real(calculate_reals(op, left.as_real(), right.as_real()));
}

bool is_list_or_tuple(const Value& value) { return value.is(Kind::kList) || value.is(Kind::kTuple); }

bool is_repeatable(const Value& value) { return value.is(Kind::kString) || is_list_or_tuple(value); }

Value repeat(const Value& value, int64_t times, Budget& budget) {
  const size_t count = value.truth() ? std::clamp<int64_t>(times, 0, kMaxTextBytes + 1) : 0;
  if (value.is(Kind::kString)) {
    check_text_size(count * value.as_text().footprint());
    budget.spend(count);
    budget.spend_on_bytes(count * value.as_text().footprint());
    Text text;
    for (size_t i = 0; i < count; ++i) text.append(value.as_text());
    return Value(std::move(text));
  }
  check_item_count(count * value.items().size());
  budget.spend_on_items(count * value.items().size());
  Items items;
  for (size_t i = 0; i < count; ++i) items.insert(items.end(), value.items().begin(), value.items().end());
  return Value(std::move(items), value.kind());
}

Value add_strings(Value left, const Value& right, Budget& budget) {
  if (left.is_markup() || right.is_markup()) {
    left = escape_html(left, budget);
    left.charge(budget);
    left.append(escape_html(right, budget).as_text(), budget);
  } else {
    left.append(right.as_text(), budget);
  }
  return left;
}

Value add_lists(const Value& left, const Value& right, Budget& budget) {
  budget.spend_on_items(left.items().size() + right.items().size());
  Items items = left.items();
  items.insert(items.end(), right.items().begin(), right.items().end());
  return Value(std::move(items), left.kind());
}

Value join_as_strings(Value left, const Value& right, Budget& budget) {
  if (!left.is(Kind::kString)) left = to_str(left, budget);
  if (left.is_markup()) {
    left.charge(budget);
    left = Value(left.as_text());
  }
  left.append(to_str(right, budget).as_text(), budget);
  return left;
}

}  // namespace

Value calculate(Operator op, Value left, const Value& right, Budget& budget) {
  if (op == Operator::kJoin) return join_as_strings(std::move(left), right, budget);
  if (left.is_number() && right.is_number()) return calculate_numbers(op, left, right);
  if (op == Operator::kAdd && left.kind() == right.kind()) {
    if (left.is(Kind::kString)) return add_strings(std::move(left), right, budget);
    if (is_list_or_tuple(left)) return add_lists(left, right, budget);
  }
  if (op == Operator::kMultiply) {
    if (is_repeatable(left) && right.is_integral()) return repeat(left, right.as_integer(), budget);
    if (is_repeatable(right) && left.is_integral()) return repeat(right, left.as_integer(), budget);
  }
  if (op == Operator::kModulo && left.is(Kind::kString)) {
    return Value(format_percent(left.as_text(), right.is(Kind::kTuple) ? right.items() : Items{right}, budget));
  }
  left.require_defined();
  right.require_defined();
  static constexpr std::string_view kSigns[] = {"+", "-", "*", "/", "//", "%", "**"};
  throw InputError("can't compute {} {} {}", left.type_name(), kSigns[static_cast<size_t>(op)], right.type_name());
}

Value negate(const Value& number) {
  return number.is_integral() ? Value::integer(multiply(number.as_integer(), -1)) : Value::real(-number.as_real());
}

}  // namespace graft::jinja
