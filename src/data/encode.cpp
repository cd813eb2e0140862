#include "data/encode.h"

#include <limits>

namespace graft::data {
namespace {

using Specials = text::Tokenizer::Specials;

bool was_added(const text::Span& span) { return span.begin == span.end; }

// Raw text follows the tokenizer's own setting for what goes before it. What goes after is for the caller to say.
text::Encoding encode_raw(const text::Tokenizer& tokenizer, std::string_view raw) {
  text::Encoding encoding = tokenizer.encode(raw, Specials::kAutomatic);
  auto& [ids, spans] = encoding;
  const auto& bos = tokenizer.special_tokens().bos;
  const auto is_bos = [&](size_t at) { return bos && tokenizer.find(*bos) == ids[at]; };
  while (!ids.empty() && was_added(spans.back()) && !(ids.size() == 1 && is_bos(0))) {
    ids.pop_back();
    spans.pop_back();
  }
  if (ids.size() > 1 && was_added(spans[0]) && ids[0] == ids[1]) {  // The text spells out its own BOS.
    ids.erase(ids.begin());
    spans.erase(spans.begin());
  }
  return encoding;
}

// A token is trained if any of it lies in an answer: one that straddles the boundary holds the answer's first letters.
// A special token can only straddle it by swallowing blanks, and stays part of the header.
Example with_labels(text::Encoding encoding, const std::vector<text::Span>& answers, const text::Tokenizer& tokenizer) {
  std::vector<int32_t> labels(encoding.ids.size(), kIgnored);
  auto answer = answers.begin();
  for (size_t at = 0; at < labels.size(); ++at) {
    const text::Span token = encoding.spans[at];
    while (answer != answers.end() && answer->end <= token.begin) ++answer;
    if (answer == answers.end()) break;
    if (token.end <= answer->begin) continue;
    const bool is_header =
        token.begin < answer->begin && token.end < answer->end && tokenizer.is_special(encoding.ids[at]);
    if (!is_header) labels[at] = encoding.ids[at];
  }
  return {std::move(encoding.ids), std::move(labels)};
}

void end_with_eos(Example& example, const text::Tokenizer& tokenizer) {
  const std::optional<int32_t> id = tokenizer.eos_id();
  if (!id) {
    throw InputError(
        "the tokenizer has no end token, so the model can't learn to stop; set eos_token in its "
        "tokenizer_config.json");
  }
  if (!example.labels.empty() && example.labels.back() == *id) return;
  example.ids.push_back(*id);
  example.labels.push_back(*id);
}

Example encode_text(const text::Tokenizer& tokenizer, std::string_view raw, size_t answer_begin) {
  Example example = with_labels(encode_raw(tokenizer, raw), {{answer_begin, raw.size()}}, tokenizer);
  end_with_eos(example, tokenizer);
  return example;
}

std::string joined_contents(const Json& messages) {
  std::string joined;
  for (const Json& message : messages) {
    const auto content = message.find("content");
    if (content == message.end() || !content->is_string()) {
      throw InputError("a turn's content isn't text, which is all that a model with no chat template can be given");
    }
    joined += content->get_ref<const std::string&>();
  }
  return joined;
}

Example encode_without_template(const Conversation& conversation, const text::Tokenizer& tokenizer) {
  if (!conversation.is_pair || !conversation.chat.tools.is_null()) {
    throw InputError(
        "this row is a chat, but the model has no chat template; use the model's instruct version, or "
        "give one with --chat-template FILE");
  }
  const Json& messages = conversation.chat.messages;
  const std::string raw = joined_contents(messages);
  return encode_text(tokenizer, raw, raw.size() - messages.back()["content"].get_ref<const std::string&>().size());
}

// Data prepared for other trainers often spells out the end token, which the template is about to add again.
void remove_written_end_tokens(Json& messages, const std::string& end_token) {
  for (Json& message : messages) {
    auto& content = message["content"].get_ref<std::string&>();
    if (message["role"] == "assistant" && trimmed(content).ends_with(end_token))
      content.erase(content.rfind(end_token));
  }
}

bool shows_tools(const text::Chat& chat, std::string_view rendered) {
  if (chat.tools.empty()) return true;
  const Json& name = function_of(chat.tools.front(), "a tool")["name"];
  return rendered.find(name.get_ref<const std::string&>()) != std::string_view::npos;
}

std::vector<text::Span> trained_answers(const std::vector<text::Span>& answers, const std::vector<bool>& trained) {
  if (std::ranges::find(trained, false) == trained.end()) return answers;
  if (answers.size() != trained.size()) {
    throw InputError(
        "the model's chat template marks {} answers for {} assistant turns, so some can't be left "
        "untrained; train on all of them",
        answers.size(), trained.size());
  }
  std::vector<text::Span> chosen;
  for (size_t turn = 0; turn < trained.size(); ++turn) {
    if (trained[turn]) chosen.push_back(answers[turn]);
  }
  return chosen;
}

Example encode_chat(Conversation conversation, const TextFormat& format, TrainOn train_on, Warnings& warnings) {
  const auto& [chat, trained, is_pair] = conversation;
  if (trained.empty() && train_on == TrainOn::kAnswers) {
    throw InputError("no assistant turn, so nothing to learn from; add one, or use --train-on all");
  }
  const std::optional<int32_t> end_of_turn = format.chat_template->end_of_turn();
  if (end_of_turn) remove_written_end_tokens(conversation.chat.messages, format.tokenizer.decode({*end_of_turn}));
  text::MarkedText marked = format.chat_template->render_marked(chat);
  if (!shows_tools(chat, marked.text)) {
    warnings.emplace_back("the model's chat template leaves out \"tools\", so the model doesn't see them");
  }
  for (const size_t message : marked.omitted) {
    warnings.push_back(
        fmt::format("the model's chat template leaves out the content of a turn from {}, so the model doesn't see it; "
                    "move it to another turn, or use --chat-template",
                    chat.messages[message]["role"].dump()));
  }

  const std::vector<text::Span> answers = trained_answers(marked.answers, trained);
  // A template with no end token gives generation nothing to stop at, unless EOS is learned.
  const bool needs_eos =
      !end_of_turn && !answers.empty() && chat.messages.back()["role"] == "assistant" && trained.back();
  if (needs_eos) marked.text.resize(answers.back().end);
  Example example = with_labels(format.tokenizer.encode(marked.text, Specials::kNone), answers, format.tokenizer);
  if (needs_eos) end_with_eos(example, format.tokenizer);
  return example;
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

Example encode_shape(Record record, const TextFormat* format, TrainOn train_on, Warnings& warnings) {
  if (auto* tokens = std::get_if<Example>(&record)) return std::move(*tokens);
  if (format == nullptr) {
    throw InputError("the model has no tokenizer, so only input_ids rows can be read; add its tokenizer.json");
  }
  if (const auto* raw = std::get_if<std::string>(&record)) {
    return trimmed(*raw).empty() ? Example{} : encode_text(format->tokenizer, *raw, 0);
  }
  auto& conversation = std::get<Conversation>(record);
  if (!format->chat_template) return encode_without_template(conversation, format->tokenizer);
  return encode_chat(std::move(conversation), *format, train_on, warnings);
}

}  // namespace

Example encode_record(Record record, const TextFormat* format, const DatasetOptions& options, Warnings& warnings) {
  const bool is_encoded = !std::holds_alternative<Example>(record);
  Example example = encode_shape(std::move(record), format, options.train_on, warnings);
  int64_t vocabulary = options.vocabulary_size;
  if (vocabulary == 0) vocabulary = format != nullptr ? format->tokenizer.size() : std::numeric_limits<int32_t>::max();
  check_vocabulary(example, vocabulary, is_encoded);
  if (options.train_on == TrainOn::kAll) example.labels = example.ids;
  if (!example.labels.empty()) example.labels.front() = kIgnored;
  return example;
}

std::vector<int32_t> encode_prompt(const TextFormat& format, const text::Chat& chat,
                                   const std::function<void(std::string_view)>& check_text) {
  const std::string text =
      format.chat_template ? format.chat_template->render(chat, true) : joined_contents(chat.messages);
  if (check_text) check_text(text);
  return (format.chat_template ? format.tokenizer.encode(text, Specials::kNone) : encode_raw(format.tokenizer, text))
      .ids;
}

}  // namespace graft::data
