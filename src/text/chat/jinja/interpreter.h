// A tree-walking interpreter for parsed templates.
#pragma once

#include <forward_list>
#include <vector>

#include "text/chat/jinja/parser/syntax.h"
#include "text/chat/jinja/template.h"

namespace graft::jinja {

// The state of one rendering. It must not be used again after an error.
class Interpreter {
 public:
  explicit Interpreter(std::vector<Variable> variables) : variables_(std::move(variables)) {}

  Rendering render(const Block& body);
  // The line of the template that is being run, for error messages.
  int line() const { return line_; }

 private:
  enum class Flow { kNext, kBreak, kContinue };

  // A scope owns the entries of variables_ from `first_variable` up to the next scope's.
  struct Scope {
    size_t first_variable;
    // The scope in which names are looked up next. For a macro, that is where it was defined, not where it was called.
    size_t parent;
    int64_t id;
  };

  // Defined in statements.cpp.
  Flow run(const Block& block, Text& out);
  Flow run(const Statement& statement, Text& out);
  Flow run_in_scope(const Block& block, Text& out);
  Flow run_for(const Statement& statement, Text& out);
  void run_generation(const Block& body, Text& out);
  Value capture(const Block& body, const Expression& filters);
  Value call_macro(const Value& macro, Arguments& arguments);
  void print(const Value& value, Text& out);
  void assign(const Expression& target, Value value);
  void define(std::string_view name, Value value);
  Value look_up(const Value& name);
  void open_scope(size_t parent);
  void close_scope();
  size_t current_scope() const { return scopes_.size() - 1; }

  // Defined in expressions.cpp.
  Value evaluate(const Expression& expression);
  Items evaluate_all(const Expression& expression, size_t begin, size_t end);
  Arguments evaluate_arguments(const Expression& call);
  Value evaluate_dict(const Expression& expression);
  Value evaluate_operation(const Expression& expression);
  Value evaluate_comparison(const Expression& expression);
  Value evaluate_call(const Expression& expression);
  Value evaluate_builtin(const Expression& expression);

  std::vector<Variable> variables_;
  std::vector<Scope> scopes_;
  int64_t scopes_opened_ = 0;
  std::forward_list<Entries> namespaces_;
  Value captured_;
  Rendering rendering_;
  Budget budget_;
  int depth_ = 0;
  int line_ = 1;
};

}  // namespace graft::jinja
