// Jinja's tests: the predicates that may follow `is`.
#include "text/chat/jinja/builtins.h"
#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/printing.h"
#include "text/chat/jinja/unicode.h"

namespace graft::jinja {
namespace {

template <Kind... kKinds>
Value is_kind(const Value& self, Arguments& /*arguments*/) {
  return Value::boolean((self.is(kKinds) || ...));
}

template <bool kTruth>
Value is_boolean(const Value& self, Arguments& /*arguments*/) {
  return Value::boolean(self.is(Kind::kBool) && self.truth() == kTruth);
}

template <Comparison kComparison>
Value compares(const Value& self, Arguments& arguments) {
  return Value::boolean(compare(kComparison, self, arguments.take("other"), arguments.budget()));
}

Value has_remainder(const Value& self, const Value& divisor, int64_t remainder, Budget& budget) {
  return Value::boolean(equal(calculate(Operator::kModulo, self, divisor, budget), Value::integer(remainder), budget));
}

template <int kRemainder>
Value has_parity(const Value& self, Arguments& arguments) {
  return has_remainder(self, Value::integer(2), kRemainder, arguments.budget());
}

Value is_divisible(const Value& self, Arguments& arguments) {
  return has_remainder(self, arguments.take("num"), 0, arguments.budget());
}

template <bool (*kHolds)(std::string_view)>
Value has_case(const Value& self, Arguments& arguments) {
  return Value::boolean(kHolds(to_str(self, arguments.budget()).view()));
}

Value is_defined(const Value& self, Arguments& /*arguments*/) { return Value::boolean(!self.is(Kind::kUndefined)); }

Value can_iterate(const Value& self, Arguments& /*arguments*/) { return Value::boolean(is_iterable(self)); }

Value is_same(const Value& self, Arguments& arguments) {
  return Value::boolean(arguments.take("other").is_same_object(self) && !self.is(Kind::kUndefined));
}

// Python's Undefined has __call__, __len__ and __getitem__, so it passes as a callable and a sequence.
constexpr Builtin kTests[] = {
    {"!=", compares<Comparison::kNotEqual>, false},
    {"<", compares<Comparison::kLess>, false},
    {"<=", compares<Comparison::kLessEqual>, false},
    {"==", compares<Comparison::kEqual>, false},
    {">", compares<Comparison::kGreater>, false},
    {">=", compares<Comparison::kGreaterEqual>, false},
    {"boolean", is_kind<Kind::kBool>, false},
    {"callable", is_kind<Kind::kFunction, Kind::kMacro, Kind::kLoop, Kind::kUndefined>, false},
    {"defined", is_defined, false},
    {"divisibleby", is_divisible},
    {"eq", compares<Comparison::kEqual>, false},
    {"equalto", compares<Comparison::kEqual>, false},
    {"even", has_parity<0>},
    {"false", is_boolean<false>, false},
    {"float", is_kind<Kind::kFloat>, false},
    {"ge", compares<Comparison::kGreaterEqual>, false},
    {"greaterthan", compares<Comparison::kGreater>, false},
    {"gt", compares<Comparison::kGreater>, false},
    {"in", compares<Comparison::kIn>, false},
    {"integer", is_kind<Kind::kInt>, false},
    {"iterable", can_iterate, false},
    {"le", compares<Comparison::kLessEqual>, false},
    {"lessthan", compares<Comparison::kLess>, false},
    {"lower", has_case<is_lower>},
    {"lt", compares<Comparison::kLess>, false},
    {"mapping", is_kind<Kind::kDict>, false},
    {"ne", compares<Comparison::kNotEqual>, false},
    {"none", is_kind<Kind::kNone>, false},
    {"number", is_kind<Kind::kBool, Kind::kInt, Kind::kFloat>, false},
    {"odd", has_parity<1>},
    {"sameas", is_same, false},
    {"sequence", is_kind<Kind::kString, Kind::kList, Kind::kTuple, Kind::kRange, Kind::kDict, Kind::kUndefined>, false},
    {"string", is_kind<Kind::kString>, false},
    {"true", is_boolean<true>, false},
    {"undefined", is_kind<Kind::kUndefined>, false},
    {"upper", has_case<is_upper>},
};

}  // namespace

const Builtin* find_test(std::string_view name) { return find_builtin(kTests, name); }

}  // namespace graft::jinja
