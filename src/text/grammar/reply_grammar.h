// The grammar of a whole constrained reply: any reasoning, and then content, tool calls, or both.
#pragma once

#include <variant>

#include "base/json.h"
#include "text/chat/reply_syntax.h"
#include "text/grammar/grammar.h"

namespace graft::text {

struct SchemaConstraint {
  Json schema;
};
struct RegexConstraint {
  std::string pattern;
};
struct ChoiceConstraint {
  std::vector<std::string> choices;
};
using ContentConstraint = std::variant<std::monostate, SchemaConstraint, RegexConstraint, ChoiceConstraint>;

struct ToolConstraint {
  struct Tool {
    std::string name;
    Json parameters;  // It is null if the tool takes none.
    bool is_strict = false;
  };

  std::vector<Tool> tools;
  bool requires_call = false;
  bool allows_several = true;
  bool omits_tools = false;  // The prompt shows other tools too, which may not be called.

  // If this is false, the model is left free, and its calls are only parsed.
  bool needs_grammar() const { return requires_call || omits_tools || std::ranges::any_of(tools, &Tool::is_strict); }
};

// `block` is the state of the reasoning block after the prompt. Throws an InputError that opens with `content_place`,
// or with "tools", if a constraint can't be enforced. A tool that isn't strict is never the cause.
Grammar reply_grammar(const ReplySyntax& syntax, ReasoningBlock block, const ContentConstraint& content,
                      const std::string& content_place, const ToolConstraint& tools = {});

}  // namespace graft::text
