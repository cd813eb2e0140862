#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "text/tokenizer/tokenizer.h"

namespace graft::text {

struct Chat {
  Json messages = Json::array();  // OpenAI's shape: role, content, tool_calls ...
  Json tools;                     // A list, or null.
};

struct MarkedText {
  std::string text;
  std::vector<Span> answers;    // Each assistant turn's content and its end token, in order.
  std::vector<size_t> omitted;  // The messages whose content the template leaves out.
};

// A model's Jinja chat template, rendered as transformers renders it. Cheap to copy, and safe to use from many threads.
class ChatTemplate {
 public:
  // Empty if the model has no template.
  static std::optional<ChatTemplate> load(const fs::path& model_folder, const Tokenizer& tokenizer);
  // `place` opens error messages.
  ChatTemplate(const std::string& source, const std::string& place, const Tokenizer& tokenizer);

  std::string render(const Chat& chat, bool add_generation_prompt) const;
  // The text of render(chat, false), with the parts that the assistant wrote. Where they can't be located with
  // certainty, or the template leaves an answer or its tool calls out, that is an InputError.
  MarkedText render_marked(const Chat& chat) const;
  // The token that closes an assistant turn, if the template has one: generation must stop at it.
  std::optional<int32_t> end_of_turn() const;

 private:
  struct Parts;
  explicit ChatTemplate(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

  std::shared_ptr<const Parts> parts_;
};

}  // namespace graft::text
