#include "text/chat/jinja/template.h"

#include <algorithm>

#include "base/error.h"
#include "text/chat/jinja/interpreter.h"
#include "text/chat/jinja/syntax.h"

namespace graft::jinja {
namespace {

bool has_generation_tag(const Block& block) {
  return std::ranges::any_of(block, [](const Statement& statement) {
    return statement.type == Statement::Type::kGeneration || std::ranges::any_of(statement.blocks, has_generation_tag);
  });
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
  has_generation_tags_ = has_generation_tag(*body_);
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
