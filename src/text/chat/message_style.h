// Templates disagree on how a message is spelt. A chat in the standard form is respelt for each, in the same way for
// training and for serving.
#pragma once

#include <string>

#include "text/chat/chat.h"

namespace graft::text {

struct MessageStyle {
  enum class CallIds {
    kOptional,
    kRequired,
    kNineCharacters,  // Mistral's templates refuse any other length.
  };

  bool content_as_parts = false;        // [{"type": "text", "text": ...}], as multimodal templates need.
  bool system_opens_user_turn = false;  // The template has no system turn, so its text opens the next user turn.
  std::string reasoning_key = kReasoningKey;
  bool arguments_as_text = false;  // A call's arguments are a JSON string.
  bool calls_need_null_content = false;
  CallIds call_ids = CallIds::kOptional;
};

// Respelling the first messages of a chat gives the first messages of the respelt chat.
Chat restyled(Chat chat, const MessageStyle& style);
// One message, apart from what depends on the others.
Json restyled_message(Json message, const MessageStyle& style);

}  // namespace graft::text
