// The interpreter's execution of statements, and its scopes.
#include <algorithm>

#include "base/error.h"
#include "text/chat/jinja/interpreter.h"
#include "text/chat/jinja/printing.h"

namespace graft::jinja {
namespace {

// The cost of looking for `name` among `count` variables.
size_t search_steps(size_t count, std::string_view name) {
  constexpr size_t kComparisonsPerStep = 8;
  const size_t cost_of_comparison = 1 + name.size() / kBytesPerStep;
  return 1 + count * cost_of_comparison / kComparisonsPerStep;
}

}  // namespace

Rendering Interpreter::render(const Block& body) {
  scopes_.reserve(8);
  scopes_.push_back({0, 0, scopes_opened_++});
  run(body, rendering_.text);
  return std::move(rendering_);
}

Interpreter::Flow Interpreter::run(const Block& block, Text& out) {
  const DepthGuard guard(depth_, kMaxCallDepth);
  for (const Statement& statement : block) {
    if (const Flow flow = run(statement, out); flow != Flow::kNext) return flow;
  }
  return Flow::kNext;
}

Interpreter::Flow Interpreter::run(const Statement& statement, Text& out) {
  using enum Statement::Type;
  line_ = statement.line;
  budget_.spend(1);
  const std::vector<Expression>& expressions = statement.expressions;
  switch (statement.type) {
    case kPrint:
      print(evaluate(expressions[0]), out);
      break;
    case kIf:
      for (size_t i = 0; i < statement.blocks.size(); ++i) {
        if (i == expressions.size() || evaluate(expressions[i]).truth()) return run(statement.blocks[i], out);
      }
      break;
    case kFor:
      return run_for(statement, out);
    case kSet:
      assign(expressions[0], evaluate(expressions[1]));
      break;
    case kSetBlock:
      assign(expressions[0], capture(statement.blocks[0], expressions[1]));
      break;
    case kFilterBlock:
      print(capture(statement.blocks[0], expressions[0]), out);
      break;
    case kMacro:
      assign(expressions[0], Value::macro(statement, scopes_.back().id));
      break;
    case kGeneration:
      run_generation(statement.blocks[0], out);
      break;
    case kBreak:
      return Flow::kBreak;
    case kContinue:
      return Flow::kContinue;
  }
  return Flow::kNext;
}

Interpreter::Flow Interpreter::run_in_scope(const Block& block, Text& out) {
  open_scope(current_scope());
  const Flow flow = run(block, out);
  close_scope();
  return flow;
}

Interpreter::Flow Interpreter::run_for(const Statement& statement, Text& out) {
  const Expression& target = statement.expressions[0];
  const size_t outer = current_scope();
  const Value state(Loop{.source = iterate(evaluate(statement.expressions[1]), budget_)});
  Loop& loop = state.loop();
  if (statement.expressions.size() > 2) {
    loop.condition = [&](const Value& item) {
      open_scope(outer);
      assign(target, item);
      const bool accepted = evaluate(statement.expressions[2]).truth();
      close_scope();
      return accepted;
    };
  }

  // Jinja runs `else` unless some iteration reached the end of the body.
  bool finished_an_iteration = false;
  Flow flow = Flow::kNext;
  for (size_t index = 0; flow != Flow::kBreak && loop.item(index) != nullptr; ++index) {
    loop.index = index;
    open_scope(outer);
    assign(target, *loop.item(index));
    define("loop", state);
    flow = run(statement.blocks[0], out);
    close_scope();
    finished_an_iteration = finished_an_iteration || flow == Flow::kNext;
  }
  // `loop` may outlive this call in a namespace, but its condition refers to this frame, so it must never run again.
  loop.tested = loop.source.items().size();
  return finished_an_iteration || statement.blocks.size() == 1 ? Flow::kNext : run_in_scope(statement.blocks[1], out);
}

void Interpreter::run_generation(const Block& body, Text& out) {
  const size_t begin = out.size();
  const size_t earlier = rendering_.generated.size();
  run_in_scope(body, out);
  if (&out != &rendering_.text) {
    rendering_.generated_elsewhere = true;
    return;
  }
  rendering_.generated.resize(earlier);  // Nested blocks are dropped, since this one covers them.
  rendering_.generated.emplace_back(begin, out.size());
  check_item_count(rendering_.generated.size());
}

Value Interpreter::capture(const Block& body, const Expression& filters) {
  Text text;
  run_in_scope(body, text);
  captured_ = Value(std::move(text));
  return evaluate(filters);
}

Value Interpreter::call_macro(const Value& macro, Arguments& arguments) {
  const std::vector<Expression>& signature = macro.macro_definition().expressions;
  const std::string_view name = signature[0].value.view();
  const auto home = std::ranges::lower_bound(scopes_, macro.macro_scope(), {}, &Scope::id);
  if (home == scopes_.end() || home->id != macro.macro_scope()) {
    throw InputError("calling the macro '{}' outside the block that defines it is not supported", name);
  }
  const int line = line_;
  open_scope(home - scopes_.begin());
  for (size_t i = 1; i < signature.size(); i += 2) {
    std::optional<Value> given = arguments.take_optional(signature[i].value.view());
    assign(signature[i], given ? *std::move(given) : evaluate(signature[i + 1]));
  }
  line_ = line;
  arguments.finish(name);
  Text text;
  run(macro.macro_definition().blocks[0], text);
  close_scope();
  return Value(std::move(text));
}

void Interpreter::print(const Value& value, Text& out) {
  if (!value.is(Kind::kString)) return print(to_str(value, budget_), out);
  value.charge(budget_);
  out.append(value.as_text());
}

void Interpreter::assign(const Expression& target, Value value) {
  if (target.type == Expression::Type::kVariable) return define(target.value.view(), std::move(value));
  if (target.type == Expression::Type::kAttribute) {
    const Value owner = evaluate(target.operands[0]);
    if (!owner.is(Kind::kNamespace)) owner.refuse("a namespace to assign to");
    return set_entry(owner.attributes(), target.value, std::move(value), budget_);
  }
  const Value parts = iterate(value, budget_);
  if (parts.items().size() != target.operands.size()) {
    throw InputError("can't unpack {} values into {} names", parts.items().size(), target.operands.size());
  }
  for (size_t i = 0; i < target.operands.size(); ++i) assign(target.operands[i], parts.items()[i]);
}

void Interpreter::define(std::string_view name, Value value) {
  const size_t first = scopes_.back().first_variable;
  budget_.spend(search_steps(variables_.size() - first, name));
  for (size_t i = variables_.size(); i > first; --i) {
    if (variables_[i - 1].name != name) continue;
    variables_[i - 1].value = std::move(value);
    return;
  }
  variables_.push_back({name, std::move(value)});
}

Value Interpreter::look_up(const Value& name) {
  const std::string_view wanted = name.view();
  for (size_t scope = current_scope();; scope = scopes_[scope].parent) {
    const size_t first = scopes_[scope].first_variable;
    const size_t end = scope == current_scope() ? variables_.size() : scopes_[scope + 1].first_variable;
    budget_.spend(search_steps(end - first, wanted));
    for (size_t i = end; i > first; --i) {
      if (variables_[i - 1].name == wanted) return variables_[i - 1].value;
    }
    if (scope == 0) return find_global(name);
  }
}

void Interpreter::open_scope(size_t parent) { scopes_.push_back({variables_.size(), parent, scopes_opened_++}); }

void Interpreter::close_scope() {
  variables_.resize(scopes_.back().first_variable);
  scopes_.pop_back();
}

}  // namespace graft::jinja
