#pragma once

#include <string>

#include "text/chat/message_style.h"

namespace graft::text {

// A template's source after a few lines of Jinja that supply a system prompt and arguments to chats that lack them.
// Those lines come first, so they win over any that an earlier run added.
std::string add_defaults(const std::string& source, const MessageStyle& style, const std::string& system,
                         const Json& arguments);

}  // namespace graft::text
