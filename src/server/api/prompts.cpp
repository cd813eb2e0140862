#include "server/api/prompts.h"

#include <algorithm>

#include "data/names.h"
#include "data/shapes/dialects.h"
#include "server/api/api_error.h"
#include "server/api/prompt_length.h"
#include "text/detokenizer.h"

namespace graft::server {
namespace {

void check_before_tokenising(std::string_view text, const data::TextFormat& format, const char* param,
                             int64_t context) {
  if (!is_far_too_long(text, format.tokenizer, context)) return;
  throw ApiError({400, param, "context_length_exceeded"},
                 "this model's maximum context length is {} tokens, but the prompt of {} bytes has more; shorten it",
                 context, text.size());
}

Prompt echo_of_text(const std::string& text, const text::Encoding& encoding) {
  Prompt prompt{encoding.ids, text};
  size_t counted_bytes = 0;
  int64_t characters = 0;
  for (const text::Span& span : encoding.spans) {
    const size_t begin = std::max(counted_bytes, span.begin);
    characters += count_characters(std::string_view(text).substr(counted_bytes, begin - counted_bytes));
    counted_bytes = begin;
    prompt.offsets.push_back(characters);
  }
  return prompt;
}

Prompt echo_of_tokens(Tokens tokens, const text::Tokenizer& tokenizer) {
  Prompt prompt{std::move(tokens)};
  text::Detokenizer detokenizer(tokenizer);
  int64_t characters = 0;
  for (const int32_t id : prompt.tokens) {
    prompt.offsets.push_back(characters);
    const std::string piece = detokenizer.add(id);
    characters += count_characters(piece);
    prompt.text += piece;
  }
  prompt.text += detokenizer.finish();
  return prompt;
}

// A template that has no levels of effort may still have a switch. The client's own arguments come first.
void add_reasoning_effort(Body& body, const data::TextFormat& format, text::Chat& chat) {
  if (body.find("reasoning_effort") == nullptr) return;
  const std::string effort = body.text("reasoning_effort");
  body.require(data::is_one_of(effort, {"none", "minimal", "low", "medium", "high", "xhigh", "max"}),
               "reasoning_effort", "none, minimal, low, medium, high, xhigh or max");
  const Json implied = {
      {"reasoning_effort", effort}, {"enable_thinking", effort != "none"}, {"thinking", effort != "none"}};
  for (const auto& [name, value] : implied.items()) {
    if (format.chat_template && format.chat_template->reads(name) && !chat.arguments.contains(name))
      chat.arguments[name] = value;
  }
}

}  // namespace

const data::TextFormat& format_for(const ServedModel& model, const char* param) {
  if (model.text->format) return *model.text->format;
  throw ApiError({.param = param}, "{} has no tokenizer, so {} can't hold text; send token ids to /v1/completions",
                 model.name, param);
}

Tokens read_tokens(const Json& list, Body& body, const std::string& key, const ServedModel& model) {
  const std::string expectation = fmt::format("a list of token ids from 0 to {}", model.vocabulary - 1);
  body.require(list.is_array(), key, expectation);
  Tokens tokens;
  for (const Json& item : list) {
    const auto id = whole_number(item, 0, model.vocabulary - 1);
    body.require(id.has_value(), key, expectation);
    tokens.push_back(static_cast<int32_t>(*id));
  }
  return tokens;
}

Prompt read_prompt(const Json& prompt, Body& body, const ServedModel& model, int64_t context, bool echoes) {
  using Specials = text::Tokenizer::Specials;
  const Specials specials = body.flag("add_special_tokens", true) ? Specials::kAutomatic : Specials::kNone;
  if (!prompt.is_string()) {
    Tokens tokens = read_tokens(prompt, body, "prompt", model);
    if (echoes && model.text->format) return echo_of_tokens(std::move(tokens), model.text->format->tokenizer);
    return {.tokens = tokens, .offsets = std::vector<int64_t>(echoes ? tokens.size() : 0)};
  }
  const auto& text = prompt.get_ref<const std::string&>();
  const data::TextFormat& format = format_for(model, "prompt");
  check_before_tokenising(text, format, "prompt", context);
  text::Encoding encoding = format.tokenizer.encode(text, specials);
  return echoes ? echo_of_text(text, encoding) : Prompt{std::move(encoding.ids)};
}

text::Chat read_chat(Body& body, const ServedModel& model) {
  const Json* messages = body.find("messages");
  body.require(messages != nullptr && messages->is_array() && !messages->empty(), "messages", "a list of messages");
  const Json* tools = body.find("tools");
  const Json* arguments = body.find("chat_template_kwargs");
  body.require(arguments == nullptr || arguments->is_object(), "chat_template_kwargs", "an object");
  const data::TextFormat& format = format_for(model, "messages");
  data::Conversation conversation;
  try {
    conversation.add_turns({"messages", *messages});
    if (arguments != nullptr) conversation.add_arguments({"chat_template_kwargs", *arguments});
    if (tools != nullptr) conversation.set_tools({"tools", *tools});
  } catch (const InputError& error) {
    throw ApiError({.param = "messages"}, "{}", error.what());
  }
  add_reasoning_effort(body, format, conversation.chat);
  return std::move(conversation.chat);
}

Tokens encode_chat(text::Chat chat, const ServedModel& model, int64_t context) try {
  const data::TextFormat& format = format_for(model, "messages");
  return data::encode_prompt(format, std::move(chat), [&](std::string_view rendered) {
    check_before_tokenising(rendered, format, "messages", context);
  });
} catch (const InputError& error) {
  throw ApiError({.param = "messages"}, "{}", error.what());
}

int64_t count_characters(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

}  // namespace graft::server
