// Reads what a request asks of the form of its reply: tool calls, a JSON schema, a pattern or a choice.
#pragma once

#include "server/api/body.h"
#include "text/grammar/reply_grammar.h"

namespace graft::server {

struct Constraints {
  text::ContentConstraint content;
  std::string content_param;   // The parameter that gave `content`. It is empty if none did.
  text::ToolConstraint tools;  // It has no tools if calls aren't to be looked for.

  bool needs_grammar() const { return !content_param.empty() || tools.needs_grammar(); }
};

// `tools` are the chat's, in OpenAI's form, or null.
Constraints read_constraints(Body& body, const Json& tools);

}  // namespace graft::server
