// Turns chats into prompts and training text with a model's chat template.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "text/chat/chat.h"
#include "text/chat/reply_syntax.h"
#include "text/chat/template_files.h"
#include "text/tokenizer/tokenizer.h"

namespace graft::text {

// One answer of a chat, with the prompt that precedes it when the model is served.
struct Exchange {
  std::string prompt;           // What ChatTemplate::prompt gives for the messages before the answer.
  std::string answer;           // All that the model must write. It ends in a stop token, unless `needs_eos`.
  bool needs_eos = false;       // The template has no stop token, so the tokenizer's EOS must follow.
  std::vector<Span> untrained;  // Byte ranges of `answer` that are left out of the loss.
  std::string rest;             // What the template writes after the answer.
};

struct TrainingText {
  std::vector<Exchange> exchanges;  // One for each trained answer, in order.
  // The whole rendered chat. It is set only if messages follow the last trained answer and the text isn't simply that
  // exchange's prompt, answer and `rest`.
  std::string whole;
};

// A model's Jinja chat template. Cheap to copy, and safe to use from many threads.
class ChatTemplate {
 public:
  // Returns nothing if the model has no template. `model_stops` are the stop tokens that the model's files name,
  // besides the tokenizer's EOS.
  static std::optional<ChatTemplate> load(const fs::path& model_folder, const Tokenizer& tokenizer,
                                          const std::vector<int32_t>& model_stops = {});
  ChatTemplate(const TemplateFiles& files, const Tokenizer& tokenizer, std::vector<int32_t> model_stops = {});
  // `place` names the template's source in error messages.
  ChatTemplate(const std::string& source, const std::string& place, const Tokenizer& tokenizer);

  // Returns exactly what transformers' apply_chat_template does.
  std::string render(const Chat& chat, bool add_generation_prompt) const;

  // prompt() and training_text() first convert the messages to the form that the template expects (message_style.h).
  // They throw an InputError if the template would drop part of the chat.

  // Returns the generation prompt for the next answer.
  std::string prompt(Chat chat) const;
  // `masks` has an entry for each assistant turn.
  TrainingText training_text(Chat chat, const std::vector<AnswerMask>& masks) const;

  // The token that closes an answer, if the template has one.
  std::optional<int32_t> end_of_turn() const;
  // All the tokens at which generation must stop: end_of_turn(), any that closes tool calls, and the model's own.
  std::vector<int32_t> stop_tokens() const;

  // How the model writes its reply to a chat that has tools, or has none. It renders a dozen chats, so keep the result.
  ReplySyntax reply_syntax(bool with_tools) const;

  // Whether any of the model's templates reads this variable.
  bool reads(std::string_view variable) const;
  // Returns the templates, changed to supply `system` to a chat that has no system turn, and each of `arguments` to a
  // chat that lacks it. Every tool that reads them then gives the prompts that training used. An empty `system` adds no
  // system turn.
  TemplateFiles with_defaults(const std::string& system, const Json& arguments) const;

 private:
  struct Parts;

  std::shared_ptr<const Parts> parts_;
};

}  // namespace graft::text
