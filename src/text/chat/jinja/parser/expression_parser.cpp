#include "text/chat/jinja/parser/expression_parser.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"

namespace graft::jinja {
namespace {

using Type = Expression::Type;
using Lexeme = Token::Type;

struct OperatorSign {
  std::string_view sign;
  Operator op;
  int precedence;
};

// Unlike Python's, Jinja's ** is left-associative and binds less tightly than a unary sign.
constexpr OperatorSign kOperators[] = {
    {"+", Operator::kAdd, 0},      {"-", Operator::kSubtract, 0}, {"~", Operator::kJoin, 1},
    {"*", Operator::kMultiply, 2}, {"/", Operator::kDivide, 2},   {"//", Operator::kFloorDivide, 2},
    {"%", Operator::kModulo, 2},   {"**", Operator::kPower, 3},
};

constexpr std::pair<std::string_view, Comparison> kComparisons[] = {
    {"==", Comparison::kEqual},     {"!=", Comparison::kNotEqual}, {"<", Comparison::kLess},
    {"<=", Comparison::kLessEqual}, {">", Comparison::kGreater},   {">=", Comparison::kGreaterEqual},
    {"in", Comparison::kIn},
};

void add_operand(Expression& parent, Expression operand) {
  if (operand.height >= kMaxNesting) DepthGuard::too_deep(kMaxNesting);
  parent.height = std::max(parent.height, operand.height + 1);
  parent.operands.push_back(std::move(operand));
}

std::optional<Value> named_constant(std::string_view name) {
  if (name == "true" || name == "True") return Value::boolean(true);
  if (name == "false" || name == "False") return Value::boolean(false);
  if (name == "none" || name == "None") return Value::none();
  return std::nullopt;
}

template <class Number>
Number read_number(const std::string& digits) {
  Number number{};
  if (std::from_chars(digits.data(), digits.data() + digits.size(), number).ec != std::errc()) {
    throw InputError("the number {:.40} is out of range", digits);
  }
  return number;
}

}  // namespace

const Token& ExpressionParser::peek(size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::next() {
  const Token& token = peek();
  ++position_;
  line_ = token.line;
  return token;
}

bool ExpressionParser::at(std::string_view word, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.type == Lexeme::kName || token.type == Lexeme::kSign) && token.text == word;
}

bool ExpressionParser::accept(std::string_view word) {
  if (!at(word)) return false;
  next();
  return true;
}

void ExpressionParser::expect(std::string_view word) {
  if (!accept(word)) unexpected(fmt::format("'{}'", word));
}

void ExpressionParser::expect_tag_end() {
  if (peek().type != Lexeme::kTagEnd) unexpected("the end of the tag");
  next();
}

void ExpressionParser::unexpected(std::string_view wanted) {
  throw InputError("expected {}, found '{:.40}'", wanted, next().text);
}

const Token& ExpressionParser::name() {
  if (peek().type != Lexeme::kName) unexpected("a name");
  return next();
}

void ExpressionParser::refuse_unknown_since(size_t count) {
  if (unknown_.size() <= count) return;
  const Expression& first = unknown_[count];
  line_ = first.line;
  (first.type == Type::kFilter ? require_filter : require_test)(first.value.view());
}

Expression ExpressionParser::node(Type type, Value value) const {
  return {.type = type, .line = line_, .value = std::move(value)};
}

template <class... Operands>
Expression ExpressionParser::combine(Type type, Operands... operands) const {
  Expression parent = node(type);
  (add_operand(parent, std::move(operands)), ...);
  return parent;
}

Expression ExpressionParser::tuple(bool conditional) {
  const auto element = [&] { return conditional ? expression() : disjunction(); };
  Expression first = element();
  if (!at(",")) return first;
  Expression all = combine(Type::kTuple, std::move(first));
  while (accept(",") && peek().type != Lexeme::kTagEnd && !at(")")) add_operand(all, element());
  return all;
}

Expression ExpressionParser::variable() {
  if (named_constant(peek().text)) unexpected("a variable");
  return node(Type::kVariable, Value::string(name().text));
}

Expression ExpressionParser::target() {
  const DepthGuard guard(depth_, kMaxNesting);
  const auto element = [&] {
    if (!accept("(")) return variable();
    Expression inner = target();
    expect(")");
    return inner;
  };
  Expression first = element();
  if (!at(",")) return first;
  Expression all = combine(Type::kTuple, std::move(first));
  while (accept(",") && !at(")")) add_operand(all, element());
  return all;
}

Expression ExpressionParser::expression() {
  const DepthGuard guard(depth_, kMaxNesting);
  const size_t unknown = count_unknown();
  Expression value = disjunction();
  while (accept("if")) {
    value = combine(Type::kConditional, std::move(value), disjunction());
    add_operand(value, accept("else") ? expression() : node(Type::kConstant));
    forgive_unknown_since(unknown);
  }
  return value;
}

Expression ExpressionParser::disjunction() {
  Expression left = conjunction();
  while (accept("or")) left = combine(Type::kOr, std::move(left), conjunction());
  return left;
}

Expression ExpressionParser::conjunction() {
  Expression left = negation();
  while (accept("and")) left = combine(Type::kAnd, std::move(left), negation());
  return left;
}

Expression ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const DepthGuard guard(depth_, kMaxNesting);
  return combine(Type::kNot, negation());
}

Expression ExpressionParser::comparison() {
  Expression chain = node(Type::kComparison);
  while (true) {
    Expression operand = arithmetic(0);
    const auto* found = std::ranges::find_if(kComparisons, [&](const auto& each) { return at(each.first); });
    const bool not_in = at("not") && at("in", 1);
    const bool ends = found == std::end(kComparisons) && !not_in;
    if (ends && chain.operands.empty()) return operand;
    add_operand(chain, std::move(operand));
    if (ends) return chain;
    if (not_in) next();
    chain.line = next().line;
    chain.comparisons.push_back(not_in ? Comparison::kNotIn : found->second);
  }
}

Expression ExpressionParser::arithmetic(int precedence) {
  Expression left = filtered();
  while (true) {
    const auto* found = std::ranges::find_if(kOperators, [&](const OperatorSign& each) { return at(each.sign); });
    if (found == std::end(kOperators) || found->precedence < precedence) return left;
    next();
    left = combine(Type::kArithmetic, std::move(left));
    left.op = found->op;
    add_operand(left, arithmetic(found->precedence + 1));
  }
}

Expression ExpressionParser::filtered() {
  Expression value = unary();
  while (true) {
    if (accept("|")) {
      value = filter(std::move(value));
    } else if (accept("is")) {
      value = test(std::move(value));
    } else {
      return value;
    }
  }
}

Expression ExpressionParser::unary() {
  if (!at("-") && !at("+")) return postfix(primary());
  const DepthGuard guard(depth_, kMaxNesting);
  const Type type = next().text == "-" ? Type::kNegative : Type::kPositive;
  return combine(type, unary());
}

Expression ExpressionParser::primary() {
  const Token& token = peek();
  if (token.type == Lexeme::kName) {
    const std::optional<Value> constant = named_constant(next().text);
    return constant ? node(Type::kConstant, *constant) : node(Type::kVariable, Value::string(token.text));
  }
  if (token.type == Lexeme::kString) {
    std::string text;
    while (peek().type == Lexeme::kString) text += next().text;
    return node(Type::kConstant, Value::string(text));
  }
  if (token.type == Lexeme::kInteger || token.type == Lexeme::kFloat) return number();
  if (accept("[")) return collection(Type::kList, "]");
  if (accept("{")) return collection(Type::kDict, "}");
  if (!accept("(")) unexpected("an expression");
  Expression inner = at(")") ? node(Type::kTuple) : tuple();
  expect(")");
  return inner;
}

Expression ExpressionParser::number() {
  const Token& token = next();
  return node(Type::kConstant, token.type == Lexeme::kInteger ? Value::integer(read_number<int64_t>(token.text))
                                                              : Value::real(read_number<double>(token.text)));
}

Expression ExpressionParser::collection(Type type, std::string_view closing) {
  Expression all = node(type);
  while (!accept(closing)) {
    add_operand(all, expression());
    if (type == Type::kDict) {
      expect(":");
      add_operand(all, expression());
    }
    if (!at(closing)) expect(",");
  }
  return all;
}

Expression ExpressionParser::postfix(Expression object) {
  while (true) {
    if (accept("[")) {
      object = subscript(std::move(object));
    } else if (at("(")) {
      object = combine(Type::kCall, std::move(object));
      add_arguments(object);
    } else if (!accept(".")) {
      return object;
    } else if (peek().type == Lexeme::kInteger) {
      object = combine(Type::kItem, std::move(object), number());
    } else {
      object = combine(Type::kAttribute, std::move(object));
      object.value = Value::string(name().text);
    }
  }
}

Expression ExpressionParser::subscript(Expression object) {
  if (at("]")) unexpected("an index");
  const auto bound = [&] { return at(":") || at("]") ? node(Type::kConstant, Value::none()) : expression(); };
  Expression access = combine(Type::kItem, std::move(object), bound());
  if (accept(":")) {
    access.type = Type::kSlice;
    add_operand(access, bound());
    accept(":");
    add_operand(access, bound());
  }
  expect("]");
  return access;
}

Expression ExpressionParser::builtin(Type type, Expression input) {
  const std::string& word = name().text;
  Expression call = combine(type, std::move(input));
  call.value = Value::string(word);
  call.builtin = type == Type::kFilter ? find_filter(word) : find_test(word);
  if (call.builtin == nullptr) unknown_.push_back(node(type, call.value));
  return call;
}

Expression ExpressionParser::filter(Expression input) {
  Expression call = builtin(Type::kFilter, std::move(input));
  if (at("(")) add_arguments(call);
  return call;
}

Expression ExpressionParser::test(Expression input) {
  const bool negated = accept("not");
  Expression call = builtin(Type::kTest, std::move(input));
  const Lexeme following = peek().type;
  const bool starts_value = following == Lexeme::kSign ? at("[") || at("{") : following != Lexeme::kTagEnd;
  if (at("(")) {
    add_arguments(call);
  } else if (starts_value && !at("else") && !at("or") && !at("and")) {
    add_operand(call, postfix(primary()));
  }
  if (negated) return combine(Type::kNot, std::move(call));
  return call;
}

void ExpressionParser::add_arguments(Expression& call) {
  expect("(");
  while (!accept(")")) {
    if (at("*")) throw InputError("unpacking arguments with '*' is not supported");
    if (accept("**")) {
      call.keywords.push_back(Value::none());
    } else if (at("=", 1)) {
      call.keywords.push_back(Value::string(name().text));
      next();
    } else if (!call.keywords.empty()) {
      unexpected("a named argument");
    }
    add_operand(call, expression());
    if (!at(")")) expect(",");
  }
}

}  // namespace graft::jinja
