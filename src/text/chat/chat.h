// A chat as the rest of the program passes it around, and the masks that say which parts of it to train on.
#pragma once

#include <string>
#include <vector>

#include "base/json.h"

namespace graft::text {

// The key of an assistant's reasoning in a Chat. It is renamed for templates that read another key.
inline constexpr const char* kReasoningKey = "reasoning_content";

struct Chat {
  Json messages = Json::array();  // OpenAI's shape: role, content, tool_calls ...
  Json tools;                     // A list, or null.
  Json arguments;                 // Further variables of the template, such as enable_thinking: an object, or null.
};

// Whether a template argument carries content. A template may ignore a switch such as enable_thinking, which callers
// send to any model, but ignoring a non-empty string, list or object would lose data.
inline bool holds_text(const Json& argument) {
  return argument.is_string() ? !argument.get_ref<const std::string&>().empty()
                              : argument.is_structured() && !argument.empty();
}

// This avoids comparing a Json with a string, which would allocate.
inline bool has_role(const Json& message, std::string_view role) {
  const auto found = message.find(std::string_view("role"));
  return found != message.end() && found->is_string() && found->get_ref<const std::string&>() == role;
}

// Which parts of an assistant's turn are trained on.
struct AnswerMask {
  struct Part {
    std::string text;
    bool trained = true;
  };

  bool trained = true;
  // If only some of the turn is trained on, this holds all of its text in order. Otherwise it is empty.
  std::vector<Part> parts;
};

}  // namespace graft::text
