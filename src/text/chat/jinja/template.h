// A Jinja engine, configured as transformers configures Jinja for chat templates.
#pragma once

#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat/jinja/value.h"

namespace graft::jinja {

struct Variable {
  std::string_view name;
  Value value;
};

struct Rendering {
  Text text;
  // The bytes [first, second) of each {% generation %} block that wrote straight to the output, in order.
  std::vector<std::pair<size_t, size_t>> generated;
  // Whether a {% generation %} block ran inside a macro or a captured block, where its place in the output is unknown.
  bool generated_elsewhere = false;
};

// The words in a template's source that may name its inputs.
struct Names {
  using Set = std::set<std::string, std::less<>>;

  Set read;       // The variables that it reads, apart from the global functions.
  Set assigned;   // The variables that it sets, in any scope.
  Set constants;  // Its string literals and attribute names.
};

// A parsed template. It is cheap to copy, and safe to use from many threads. Errors are InputErrors that start with
// "place:line: ".
class Template {
 public:
  Template(std::string_view source, std::string place);

  Rendering render(std::vector<Variable> variables) const;
  const std::string& place() const { return place_; }
  Names names() const;

 private:
  std::string place_;
  std::shared_ptr<const std::vector<Statement>> body_;
};

}  // namespace graft::jinja
