#include "data/encode.h"

#include <limits>

#include "base/spelling.h"
#include "data/sequences.h"

namespace graft::data {
namespace {

// Data prepared for other trainers often spells out the token that ends an answer. Returns the text before that token,
// or nothing if the text doesn't end in one.
std::optional<std::string_view> before_written_stop(std::string_view text, const TextFormat& format) {
  text = text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
  for (const std::string& stop : format.stop_texts) {
    if (text.ends_with(stop)) return text.substr(0, text.size() - stop.size());
  }
  return std::nullopt;
}

Example encode_text(const TextFormat& format, std::string_view raw, TextKind kind) {
  if (trimmed(raw).empty()) return {};
  const bool ends_in_stop = before_written_stop(raw, format).has_value();
  if (ends_in_stop) raw = raw.substr(0, raw.find_last_not_of(" \t\r\n") + 1);
  const std::vector<int32_t> ids = encode_raw(format.tokenizer, raw).ids;
  Example example{ids, ids};
  if (!ends_in_stop && kind != TextKind::kUnfinishedRunningText) end_with_eos(example, format.tokenizer);
  return example;
}

// Returns the prompt for a model with no chat template: the first `count` turns, with a blank line after the system
// prompt and each answer.
std::string plain_prompt(const TextFormat& format, const text::Chat& chat, size_t count) {
  const Json& messages = chat.messages;
  const bool has_more = !chat.tools.is_null() ||
                        std::any_of(chat.arguments.begin(), chat.arguments.end(), text::holds_text) ||
                        std::any_of(messages.begin(), messages.end(), [](const Json& message) {
                          return message.contains("tool_calls") || !message.value("content", Json()).is_string();
                        });
  if (has_more) {
    throw InputError(
        "the model has no chat template, so it can't be given tools, documents or other arguments; train it with {}",
        spell("chat-template", "chatml"));
  }
  std::string prompt = format.system.empty() || text::has_role(messages.at(0), "system") ? "" : format.system + "\n\n";
  for (size_t index = 0; index < count; ++index) {
    const auto& content = messages[index]["content"].get_ref<const std::string&>();
    const bool is_user = text::has_role(messages[index], "user");
    prompt += content + (is_user || content.empty() ? "" : "\n\n");
  }
  return prompt;
}

// The line break between a question and its answer is part of the answer. Serving can then give any prompt as it is,
// without knowing whether the model was taught answers or completions.
Example encode_without_template(const Conversation& conversation, const TextFormat& format) {
  if (conversation.joining == Conversation::Joining::kNeedsTemplate) {
    throw UnreadPart(
        "this row is a chat, but the model has no chat template; give it one with {}, or use the model's instruct "
        "version",
        spell("chat-template", "chatml"));
  }
  if (!conversation.masks.back().trained) return {};
  const Json& messages = conversation.chat.messages;
  text::Exchange exchange{plain_prompt(format, conversation.chat, messages.size() - 1),
                          messages.back()["content"].get<std::string>(), /*needs_eos=*/true};
  const auto is_space = [](char letter) { return trimmed({&letter, 1}).empty(); };
  if (conversation.joining == Conversation::Joining::kOnNewLine && !exchange.prompt.empty() &&
      !is_space(exchange.prompt.back()) && !exchange.answer.empty() && !is_space(exchange.answer.front())) {
    exchange.answer.insert(0, "\n");
  }
  return encode_exchange(format.tokenizer, encode_raw(format.tokenizer, exchange.prompt), exchange);
}

// Removes a stop token that is written at the end of an answer, since the template or the encoder adds its own.
void remove_written_stops(Json& messages, const TextFormat& format) {
  for (Json& message : messages) {
    if (!text::has_role(message, "assistant") || !message["content"].is_string()) continue;
    auto& content = message["content"].get_ref<std::string&>();
    if (const auto rest = before_written_stop(content, format)) content.resize(rest->size());
  }
}

Example encode_chat(Conversation conversation, const TextFormat& format, const DatasetOptions& options,
                    PromptEncoder& prompts) {
  const bool trains_all = options.train_on == TrainOn::kAll;
  const Json& messages = conversation.chat.messages;
  const size_t greetings = text::has_role(messages[0], "assistant") ? 1 : 0;
  if (!trains_all && conversation.masks.size() == greetings)
    throw InputError("no assistant turn answers a prompt, so nothing to learn from; add one, or use {}",
                     spell("train-on", "all"));
  if (!trains_all && !conversation.trained_prompt_mark.empty()) {
    throw UnreadPart(
        "{:?} asks for a turn to be trained that isn't the assistant's; train every turn with {}, or only the answers "
        "with {}",
        conversation.trained_prompt_mark, spell("train-on", "all"),
        IgnoredColumns(options.ignore_columns).option_with({conversation.trained_prompt_mark}));
  }
  if (trains_all) conversation.masks.assign(conversation.masks.size(), {});
  const text::TrainingText text = format.chat_template->training_text(std::move(conversation.chat), conversation.masks);
  std::vector<Example> sequences;
  sequences.reserve(text.exchanges.size());
  for (const text::Exchange& exchange : text.exchanges)
    sequences.push_back(encode_exchange(format.tokenizer, prompts.encode(format.tokenizer, exchange.prompt), exchange));
  std::erase_if(sequences, [](const Example& sequence) { return sequence.trained_tokens() == 0; });
  if (trains_all && !text.whole.empty()) {
    const std::vector<int32_t> ids = format.tokenizer.encode(text.whole, text::Tokenizer::Specials::kNone).ids;
    sequences.push_back({ids, std::vector(ids.size(), kIgnored)});
  }
  return sequences.empty() ? Example() : join_sequences(std::move(sequences));
}

void check_vocabulary(const Example& example, int64_t size, bool is_encoded) {
  const auto is_known = [&](int32_t id) { return id >= 0 && id < size; };
  for (size_t at = 0; at < example.ids.size(); ++at) {
    const int32_t id = example.ids[at];
    const int32_t label = example.labels[at];
    if (!is_known(id) && is_encoded) {
      throw InputError("the tokenizer gives token {}, but the model's vocabulary has {}; use the model's own tokenizer",
                       id, size);
    }
    if (!is_known(id)) {
      throw InputError("\"input_ids\" holds {}, outside the vocabulary of {}; tokenize with this model's tokenizer", id,
                       size);
    }
    if (!is_known(label) && label != kIgnored) {
      throw InputError("\"labels\" holds {}, which is neither -100 nor within the vocabulary of {}", label, size);
    }
  }
}

Example encode_shape(Record record, const TextFormat* format, const DatasetOptions& options, TextKind kind,
                     PromptEncoder& prompts) {
  if (auto* tokens = std::get_if<Example>(&record)) return std::move(*tokens);
  if (format == nullptr) {
    throw InputError("the model has no tokenizer, so only input_ids rows can be read; add its tokenizer.json");
  }
  if (const auto* raw = std::get_if<std::string>(&record)) return encode_text(*format, *raw, kind);
  auto& conversation = std::get<Conversation>(record);
  remove_written_stops(conversation.chat.messages, *format);
  if (!format->chat_template || conversation.joining == Conversation::Joining::kPlainText)
    return encode_without_template(conversation, *format);
  return encode_chat(std::move(conversation), *format, options, prompts);
}

std::vector<Example> split_plain_text(const Example& text, int64_t length, const text::Tokenizer& tokenizer) {
  const std::vector<int32_t> opening = encode_raw(tokenizer, "").ids;
  return split_text(text, length, opening.empty() ? std::nullopt : std::optional(opening.front()));
}

}  // namespace

EncodedRecord encode_record(Record record, const TextFormat* format, const DatasetOptions& options, TextKind kind,
                            PromptEncoder& prompts) {
  const bool is_encoded = !std::holds_alternative<Example>(record);
  const bool is_text = std::holds_alternative<std::string>(record);
  Example example = encode_shape(std::move(record), format, options, kind, prompts);
  int64_t vocabulary = options.vocabulary_size;
  if (vocabulary == 0) vocabulary = format != nullptr ? format->tokenizer.size() : std::numeric_limits<int32_t>::max();
  check_vocabulary(example, vocabulary, is_encoded);
  if (options.train_on == TrainOn::kAll) example.labels = example.ids;
  if (!example.labels.empty()) example.labels.front() = kIgnored;
  for (const Example::Branch& branch : example.branches) example.labels[branch.begin] = kIgnored;

  EncodedRecord encoded;
  const int64_t limit = options.length_limit();
  if (example.longest_sequence() <= limit || example.trained_tokens() == 0) {
    encoded.examples.push_back(std::move(example));
  } else if (is_text && (kind != TextKind::kRow || !options.max_length)) {
    encoded.examples = split_plain_text(example, limit, format->tokenizer);
  } else {
    encoded.was_cut = encoded.examples.emplace_back(cut_to(example, limit)).trained_tokens() < example.trained_tokens();
    if (encoded.was_cut && !options.max_length) {
      throw InputError(
          "the row has {} tokens, but the model takes {}; leave such rows out with {}, or cut them with {}",
          example.longest_sequence(), limit, spell("skip-bad-rows"), spell("max-length", limit));
    }
  }
  return encoded;
}

std::vector<int32_t> encode_prompt(const TextFormat& format, text::Chat chat,
                                   const std::function<void(std::string_view)>& check_text) {
  remove_written_stops(chat.messages, format);
  const std::string text = format.chat_template ? format.chat_template->prompt(std::move(chat))
                                                : plain_prompt(format, chat, chat.messages.size());
  if (check_text) check_text(text);
  return format.chat_template ? format.tokenizer.encode(text, text::Tokenizer::Specials::kNone).ids
                              : encode_raw(format.tokenizer, text).ids;
}

}  // namespace graft::data
