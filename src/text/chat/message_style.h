// Templates disagree on the form of a message. This converts a chat from the standard form to a template's, in the same
// way for training and for serving.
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

  bool content_as_parts = false;  // [{"type": "text", "text": ...}], as multimodal templates need.
  // The template has no system turn, so the system prompt is put at the start of the next user turn.
  bool system_opens_user_turn = false;
  std::string reasoning_key = kReasoningKey;
  bool arguments_as_text = false;  // A call's arguments are a JSON string.
  bool calls_need_null_content = false;
  CallIds call_ids = CallIds::kOptional;
};

// Writes JSON with the spacing of Python's json.dumps, which is what models were trained on.
std::string spaced_json(const Json& value);

// Converts a chat to `style`. Converting a prefix of a chat gives a prefix of the converted chat.
Chat restyled(Chat chat, const MessageStyle& style);
// Converts one message, leaving out the changes that depend on other messages (system turns and call ids).
Json restyled_message(Json message, const MessageStyle& style);

}  // namespace graft::text
