#include "text/chat/jinja/template.h"

#include "base/error.h"
#include "text/chat/jinja/interpreter.h"
#include "text/chat/jinja/parser/syntax.h"

namespace graft::jinja {
namespace {

void collect_names(const Expression& expression, Names::Set& variables, Names::Set& constants) {
  using enum Expression::Type;
  if (expression.type == kVariable && find_global(expression.value).is(Kind::kUndefined))
    variables.emplace(expression.value.view());
  if ((expression.type == kConstant || expression.type == kAttribute) && expression.value.is(Kind::kString))
    constants.emplace(expression.value.view());
  for (const Expression& operand : expression.operands) collect_names(operand, variables, constants);
}

// Whether a statement's expression number `index` is a name that it binds.
bool is_target(const Statement& statement, size_t index) {
  using enum Statement::Type;
  if (statement.type == kMacro) return index == 0 || index % 2 == 1;
  return index == 0 && (statement.type == kFor || statement.type == kSet || statement.type == kSetBlock);
}

void collect_names(const Block& block, Names& names) {
  for (const Statement& statement : block) {
    for (size_t i = 0; i < statement.expressions.size(); ++i)
      collect_names(statement.expressions[i], is_target(statement, i) ? names.assigned : names.read, names.constants);
    if (statement.type == Statement::Type::kFor) names.assigned.emplace("loop");
    for (const Block& inner : statement.blocks) collect_names(inner, names);
  }
}

}  // namespace

Template::Template(std::string_view source, std::string place) : place_(std::move(place)) {
  if (source.size() > kMaxSourceBytes) {
    throw InputError("{}: the template is longer than the limit of {} MiB", place_, kMaxSourceBytes >> 20);
  }
  int line = 1;
  try {
    body_ = std::make_shared<Block>(parse(source, line));
  } catch (const InputError& error) {
    throw InputError("{}:{}: {}", place_, line, error.what());
  }
}

Names Template::names() const {
  Names names;
  collect_names(*body_, names);
  return names;
}

Rendering Template::render(std::vector<Variable> variables) const {
  Interpreter interpreter(std::move(variables));
  try {
    return interpreter.render(*body_);
  } catch (const InputError& error) {
    throw InputError("{}:{}: {}", place_, interpreter.line(), error.what());
  }
}

}  // namespace graft::jinja
