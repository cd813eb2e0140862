#pragma once

#include <vector>

#include "text/chat/conversation.h"
#include "text/chat/turn_format.h"

namespace graft::text {

// The assistant's parts of `rendering`, which is the whole conversation with no generation prompt.
// Headers and end tokens are sought only in text that the template wrote, so a message can't imitate them.
std::vector<Span> locate_answers(const Renderer& renderer, const TurnFormat& format, const Conversation& conversation,
                                 const jinja::Rendering& rendering);

// The messages that have content, of which `text` shows nothing.
std::vector<size_t> omitted_contents(const Conversation& conversation, const jinja::Text& text);

}  // namespace graft::text
