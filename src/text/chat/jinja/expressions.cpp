// The interpreter's evaluation of expressions.
#include "base/error.h"
#include "text/chat/jinja/interpreter.h"

namespace graft::jinja {
namespace {

void unpack(const Value& dict, Entries& named, Budget& budget) {
  if (!dict.is(Kind::kDict)) throw InputError("'**' needs a dict, found {}", dict.type_name());
  for (const auto& [key, value] : dict.entries()) {
    if (!key.is(Kind::kString)) throw InputError("'**' needs strings as keys, found {}", key.type_name());
    budget.spend_on_items(1);
    for (const auto& earlier : named) {
      budget.spend(1 + key.view().size() / kBytesPerStep);
      if (earlier.first.view() == key.view()) throw InputError("the argument '{}' is given twice", key.view());
    }
    named.emplace_back(key, value);
  }
}

}  // namespace

using Type = Expression::Type;

Value Interpreter::evaluate(const Expression& expression) {
  const DepthGuard guard(depth_, kMaxCallDepth);
  budget_.spend(1);
  const std::vector<Expression>& operands = expression.operands;
  switch (expression.type) {
    case Type::kConstant:
      return expression.value;
    case Type::kVariable:
      return look_up(expression.value);
    case Type::kCaptured:
      return std::exchange(captured_, {});
    case Type::kList:
    case Type::kTuple:
      budget_.spend_on_items(1);
      return Value(evaluate_all(expression, 0, operands.size()),
                   expression.type == Type::kList ? Kind::kList : Kind::kTuple);
    case Type::kDict:
      return evaluate_dict(expression);
    case Type::kCall:
      return evaluate_call(expression);
    case Type::kFilter:
    case Type::kTest:
      return evaluate_builtin(expression);
    case Type::kNot:
      return Value::boolean(!evaluate(operands[0]).truth());
    case Type::kComparison:
      return evaluate_comparison(expression);
    case Type::kAnd:
    case Type::kOr:
      if (Value left = evaluate(operands[0]); left.truth() == (expression.type == Type::kOr)) return left;
      return evaluate(operands[1]);
    case Type::kConditional:
      return evaluate(operands[evaluate(operands[1]).truth() ? 0 : 2]);
    default:
      return evaluate_operation(expression);
  }
}

Items Interpreter::evaluate_all(const Expression& expression, size_t begin, size_t end) {
  budget_.spend_on_items(end - begin);
  Items values;
  values.reserve(end - begin);
  for (size_t i = begin; i < end; ++i) values.push_back(evaluate(expression.operands[i]));
  return values;
}

Arguments Interpreter::evaluate_arguments(const Expression& call) {
  size_t next = call.operands.size() - call.keywords.size();
  Items positional = evaluate_all(call, 1, next);
  Entries named;
  for (const Value& keyword : call.keywords) {
    Value value = evaluate(call.operands[next++]);
    if (keyword.is(Kind::kNone)) {
      unpack(value, named, budget_);
    } else {
      named.emplace_back(keyword, std::move(value));
    }
  }
  line_ = call.line;
  return Arguments(budget_, std::move(positional), std::move(named));
}

Value Interpreter::evaluate_dict(const Expression& expression) {
  Items parts = evaluate_all(expression, 0, expression.operands.size());
  Entries entries;
  for (size_t i = 0; i < parts.size(); i += 2) set_entry(entries, parts[i], std::move(parts[i + 1]), budget_);
  return Value(std::move(entries));
}

Value Interpreter::evaluate_operation(const Expression& expression) {
  const std::vector<Expression>& operands = expression.operands;
  Value first = evaluate(operands[0]);
  const Value second = operands.size() > 1 ? evaluate(operands[1]) : Value();
  const Items rest = operands.size() > 2 ? evaluate_all(expression, 2, operands.size()) : Items();
  line_ = expression.line;
  switch (expression.type) {
    case Type::kAttribute:
      return get_attribute(first, expression.value, budget_);
    case Type::kItem:
      return get_item(first, second, budget_);
    case Type::kSlice:
      return get_slice(first, second, rest[0], rest[1], budget_);
    case Type::kNegative:
      return negate(first);
    case Type::kPositive:
      return first.is_integral() ? Value::integer(first.as_integer()) : Value::real(first.as_real());
    default:
      return calculate(expression.op, std::move(first), second, budget_);
  }
}

Value Interpreter::evaluate_comparison(const Expression& expression) {
  Value left = evaluate(expression.operands[0]);
  for (size_t i = 0; i < expression.comparisons.size(); ++i) {
    Value right = evaluate(expression.operands[i + 1]);
    line_ = expression.line;
    if (!compare(expression.comparisons[i], left, right, budget_)) return Value::boolean(false);
    left = std::move(right);
  }
  return Value::boolean(true);
}

Value Interpreter::evaluate_call(const Expression& expression) {
  const Expression& named = expression.operands[0];
  const Value callee = evaluate(named);
  Arguments arguments = evaluate_arguments(expression);
  if (callee.is(Kind::kMacro)) return call_macro(callee, arguments);
  if (callee.is(Kind::kUndefined) && (named.type == Type::kAttribute || named.type == Type::kVariable)) {
    throw InputError("calling '{:.80}' is not supported{}", named.value.view(),
                     named.type == Type::kAttribute ? " on this value" : "");
  }
  if (!callee.is(Kind::kFunction)) callee.refuse("a macro or a function to call");

  const Function& function = callee.function();
  if (!function.self.is(Kind::kUndefined)) return call_method(function, arguments);
  Value result = call_global(function.name, arguments);
  if (function.name != "namespace") return result;
  return Value::name_space(namespaces_.emplace_front(result.entries()));
}

Value Interpreter::evaluate_builtin(const Expression& expression) {
  const Value input = evaluate(expression.operands[0]);
  Arguments arguments = evaluate_arguments(expression);
  if (expression.builtin != nullptr) return expression.builtin->call(input, arguments);
  return (expression.type == Type::kFilter ? require_filter : require_test)(expression.value.view())
      .call(input, arguments);
}

}  // namespace graft::jinja
