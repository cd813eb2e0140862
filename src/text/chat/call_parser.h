// Reads the tool calls of a reply.
#pragma once

#include "text/chat/scanner.h"

namespace graft::text {

struct ToolCall {
  std::string name;
  std::string arguments;  // A JSON object.
};

// `scanner` is at the first call's name. On success it is left after the last call; otherwise the result is empty.
// `tools` are the request's, in OpenAI's form. Their schemas tell the text "7" from the number where the syntax
// doesn't.
std::vector<ToolCall> parse_calls(Scanner& scanner, const CallSyntax& syntax, const Json& tools);

}  // namespace graft::text
