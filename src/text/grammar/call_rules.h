#pragma once

#include "text/grammar/reply_grammar.h"

namespace graft::text {

// Returns the rule of a reply's tool calls, from the first one's name to their end, as the template writes them.
Grammar::State calls_rule(GrammarBuilder& builder, const CallSyntax& syntax, const ToolConstraint& tools);

// Reads one of the syntax's texts. `name` is that of the call that it is in.
Grammar::State call_text(GrammarBuilder& builder, Grammar::State from, std::string_view text,
                         const std::string& name = "");

}  // namespace graft::text
