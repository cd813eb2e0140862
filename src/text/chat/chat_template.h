#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "text/chat/chat.h"
#include "text/chat/template_files.h"
#include "text/tokenizer/tokenizer.h"

namespace graft::text {

// One answer of a chat, with the prompt that it is served after.
struct Exchange {
  std::string prompt;           // What ChatTemplate::prompt gives for the messages before the answer.
  std::string answer;           // All that the model must write. It ends in a stop token, unless `needs_eos`.
  bool needs_eos = false;       // The template has no stop token, so the tokenizer's EOS must follow.
  std::vector<Span> untrained;  // Within `answer`.
  std::string rest;             // What the template writes after the answer.
};

struct TrainingText {
  std::vector<Exchange> exchanges;  // For each trained answer, in order.
  // The whole chat, if it goes on after the last of those in a way that isn't that exchange's `rest`.
  std::string whole;
};

// A model's Jinja chat template. Cheap to copy, and safe to use from many threads.
class ChatTemplate {
 public:
  // Empty if the model has no template. `model_stops` are the tokens at which its files say that generation stops,
  // besides the tokenizer's EOS.
  static std::optional<ChatTemplate> load(const fs::path& model_folder, const Tokenizer& tokenizer,
                                          const std::vector<int32_t>& model_stops = {});
  ChatTemplate(const TemplateFiles& files, const Tokenizer& tokenizer, std::vector<int32_t> model_stops = {});
  // `place` opens error messages.
  ChatTemplate(const std::string& source, const std::string& place, const Tokenizer& tokenizer);

  // Exactly what transformers' apply_chat_template gives.
  std::string render(const Chat& chat, bool add_generation_prompt) const;

  // These two first respell the messages as the template expects them. They throw an InputError if it can't write a
  // part of the chat.

  // The text that asks for the next answer.
  std::string prompt(Chat chat) const;
  // `masks` has an entry for each assistant turn.
  TrainingText training_text(Chat chat, const std::vector<AnswerMask>& masks) const;

  // The token that closes an answer, if the template has one.
  std::optional<int32_t> end_of_turn() const;
  // That token, any that closes tool calls, and the model's own: generation must stop at each.
  std::vector<int32_t> stop_tokens() const;

  // Whether any of the model's templates reads this variable.
  bool reads(std::string_view variable) const;
  // The templates, changed so that chats that have no system turn or lack one of the arguments get these. Every tool
  // that reads the templates then gives the prompts that training used. An empty `system` is none.
  TemplateFiles with_defaults(const std::string& system, const Json& arguments) const;

 private:
  struct Parts;

  std::shared_ptr<const Parts> parts_;
};

}  // namespace graft::text
