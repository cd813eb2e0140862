// A chat as a template's variables. Each string is labelled with the part of the chat that it belongs to, so that it
// can be traced in the template's output.
#pragma once

#include <vector>

#include "text/chat/chat.h"
#include "text/chat/jinja/template.h"

namespace graft::text {

// A part of a chat that a template may write or leave out. A jinja::Origin is an index into a list of these.
struct ChatPart {
  enum class Kind { kTools, kDocuments, kContent, kReasoning, kToolCall, kOther };
  static constexpr size_t kNoMessage = SIZE_MAX;

  Kind kind = Kind::kOther;
  size_t message = kNoMessage;
  // The number of bytes in its text that aren't white space. 0 means that dropping the part loses nothing.
  size_t visible_bytes = 0;
};

size_t count_visible_bytes(std::string_view text);

// Converts JSON to a template value, with every string labelled `origin`.
jinja::Value to_template_value(const Json& json, jinja::Origin origin);

class Conversation {
 public:
  explicit Conversation(const Chat& chat);

  // Returns the messages before `index`, followed by `message`. The parts of the earlier messages keep their origins.
  Conversation ending_in(size_t index, const Json& message) const;

  const std::vector<ChatPart>& parts() const { return parts_; }
  // Whether a run of a rendering came from message `index`.
  bool is_from(const jinja::Run& run, size_t index) const {
    return run.origin != jinja::kMixedOrigin && parts_[run.origin].message == index;
  }

 private:
  friend class Renderer;

  jinja::Value add_part(const Json& json, ChatPart::Kind kind, size_t message);
  void add_message(const Json& message);

  std::vector<ChatPart> parts_;
  jinja::Items messages_;
  jinja::Value tools_;
  std::vector<std::pair<std::string, jinja::Value>> arguments_;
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

// Returns the text that the template itself wrote after the last string that came from the chat.
std::string_view text_after_inputs(const jinja::Text& text);

}  // namespace graft::text
