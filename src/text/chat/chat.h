#pragma once

#include <string>
#include <vector>

#include "base/json.h"

namespace graft::text {

// The key of an assistant's reasoning in a Chat. Templates that read another key are given that one.
inline constexpr const char* kReasoningKey = "reasoning_content";

struct Chat {
  Json messages = Json::array();  // OpenAI's shape: role, content, tool_calls ...
  Json tools;                     // A list, or null.
  Json arguments;                 // Further variables of the template, such as enable_thinking: an object, or null.
};

// Switches are sent to any model, whether its template has them or not, but an argument with text would be missed.
inline bool holds_text(const Json& argument) {
  return argument.is_string() ? !argument.get_ref<const std::string&>().empty()
                              : argument.is_structured() && !argument.empty();
}

// Comparing a Json with a string would allocate one.
inline bool has_role(const Json& message, std::string_view role) {
  const auto found = message.find(std::string_view("role"));
  return found != message.end() && found->is_string() && found->get_ref<const std::string&>() == role;
}

// Which of an assistant's turn is to be learned.
struct AnswerMask {
  struct Part {
    std::string text;
    bool trained = true;
  };

  bool trained = true;
  std::vector<Part> parts;  // All of the turn's text in order, if only some of it is trained. Otherwise empty.
};

}  // namespace graft::text
