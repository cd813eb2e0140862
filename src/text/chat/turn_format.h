#pragma once

#include <optional>
#include <string>

#include "text/chat/conversation.h"
#include "text/tokenizer/tokenizer.h"

namespace graft::text {

// The text that a template writes around an assistant's turn. Any of it may be empty.
struct TurnFormat {
  std::string header;               // "<|im_start|>assistant\n"
  bool header_is_prompted = false;  // Whether add_generation_prompt writes the header.
  std::string prefill;              // What that writes after the header, and earlier turns lack: "<think>\n".
  std::string closing;              // The end token, or plain text.
  std::string last_closing;         // The same for the chat's last turn.
  std::optional<int32_t> end_token;
};

// Learns the format by rendering `sample`: four turns, the user's and the assistant's in turn.
TurnFormat learn_turn_format(const Renderer& renderer, const Conversation& sample, const Tokenizer& tokenizer);

// What the template wrote after the last of its inputs.
std::string_view text_after_inputs(const jinja::Text& text);

}  // namespace graft::text
