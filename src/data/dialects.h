// The many ways of writing a chat, brought to the one that templates expect.
#pragma once

#include <vector>

#include "data/fields.h"
#include "text/chat/chat_template.h"

namespace graft::data {

struct Conversation {
  text::Chat chat;
  std::vector<bool> trained;  // For each assistant turn.
  bool is_pair = false;       // One prompt and its answer, which a model can learn without a template.

  void add_turn(std::string_view role, std::string content);
  // A list of turns in OpenAI's or ShareGPT's form, or such a list as a JSON string.
  void add_turns(const Field& turns);
  void set_tools(const Field& tools);
};

// A call or a tool is {"type": "function", "function": {...}}, or the inner object alone. Gives the inner object.
const Json& function_of(const Json& entry, std::string_view what);

}  // namespace graft::data
