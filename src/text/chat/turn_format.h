// What a template expects of a chat and how it ends an answer. Both are inferred by rendering a few sample chats.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "text/chat/conversation.h"
#include "text/chat/message_style.h"
#include "text/chat/reasoning.h"
#include "text/tokenizer/tokenizer.h"

namespace graft::text {

struct StopToken {
  int32_t id = 0;
  std::string text;
};

struct TurnFormat {
  MessageStyle style;
  std::optional<ReasoningMarkers> reasoning;
  std::string reasoning_switch;  // The argument that turns reasoning on, if the prompt has it off by default.

  std::optional<StopToken> end_of_answer;
  std::optional<StopToken> end_of_calls;  // Set only if tool calls end in a different token than answers do.
  std::vector<StopToken> stops;           // The two above, and the model's own stop tokens.
};

// `model_stops` are the stop tokens that the model's files name. `for_tools` says that the template is meant for chats
// with tools.
TurnFormat learn_turn_format(const Renderer& renderer, std::string_view source, bool for_tools,
                             const Tokenizer& tokenizer, const std::vector<int32_t>& model_stops);

}  // namespace graft::text
