// Builds a run's system prompt and template arguments into its chat template.
#pragma once

#include <string>

#include "text/chat/message_style.h"

namespace graft::text {

// Returns `source` with a few lines of Jinja in front, which supply the system prompt and arguments to chats that lack
// them. The new lines come first, so they take precedence over any that an earlier run added.
std::string add_defaults(const std::string& source, const MessageStyle& style, const std::string& system,
                         const Json& arguments);

}  // namespace graft::text
