// A chat as a template sees it. Each string is labelled with its message, so it can be followed into the output.
#pragma once

#include <optional>
#include <vector>

#include "text/chat/jinja/template.h"

namespace graft::text {

struct Chat;

constexpr jinja::Origin kToolsOrigin = 0;

constexpr jinja::Origin origin_of(size_t message, bool tool_calls) {
  return static_cast<jinja::Origin>(2 * message) + (tool_calls ? 2 : 1);
}

constexpr std::optional<size_t> message_of(jinja::Origin origin) {
  return origin > kToolsOrigin ? std::optional<size_t>((origin - 1) / 2) : std::nullopt;
}

struct Conversation {
  struct Turn {
    bool by_assistant = false;
    bool has_content = false;  // More than white space.
    bool has_tool_calls = false;
  };

  explicit Conversation(const Chat& chat);

  jinja::Items messages;
  std::vector<Turn> turns;  // One for each message.
  jinja::Value tools;
};

// A template with the variables that transformers gives it.
class Renderer {
 public:
  using Tokens = std::vector<std::pair<std::string, jinja::Value>>;  // bos_token and the like.

  Renderer(jinja::Template compiled, Tokens tokens) : template_(std::move(compiled)), tokens_(std::move(tokens)) {}

  // Renders the first `count` messages.
  jinja::Rendering render(const Conversation& conversation, size_t count, bool add_generation_prompt) const;
  const jinja::Template& compiled() const { return template_; }

 private:
  jinja::Template template_;
  Tokens tokens_;
};

}  // namespace graft::text
