#include "data/prompts.h"

#include "base/log.h"
#include "base/spelling.h"
#include "data/exchange_tokens.h"

namespace graft::data {
namespace {

// Returns the tokens before the last run of trained ones, or all of them if they are all trained or none is.
std::vector<int32_t> before_last_answer(Example example) {
  const auto last = std::ranges::find_if(example.labels.rbegin(), example.labels.rend(),
                                         [](int32_t label) { return label != kIgnored; });
  const auto context = std::find(last, example.labels.rend(), kIgnored);
  if (context != example.labels.rend()) example.ids.resize(example.labels.rend() - context);
  return std::move(example.ids);
}

std::vector<int32_t> unchecked_prompt_ids(Record record, const TextFormat& format, bool raw) {
  if (auto* tokens = std::get_if<Example>(&record)) return before_last_answer(std::move(*tokens));
  text::Chat chat;
  if (auto* conversation = std::get_if<Conversation>(&record)) {
    chat = std::move(conversation->chat);
  } else {
    chat.messages.push_back({{"role", "user"}, {"content", std::get<std::string>(record)}});
  }
  take_last_answer(chat);
  if (chat.messages.empty()) throw InputError("the row has no prompt");
  if (!raw) return encode_prompt(format, std::move(chat));
  if (chat.messages.size() > 1 || !chat.tools.is_null())
    throw InputError("the row is a chat, which needs the chat template; leave out {}", spell("raw"));
  const auto text = chat.messages[0]["content"].get<std::string>();
  return format.tokenizer.encode(text, text::Tokenizer::Specials::kAutomatic).ids;
}

}  // namespace

std::optional<std::string> take_last_answer(text::Chat& chat) {
  std::optional<std::string> answer;
  while (!chat.messages.empty() && text::has_role(chat.messages.back(), "assistant")) {
    if (const Json content = chat.messages.back().value("content", Json()); !answer && content.is_string())
      answer = content;
    chat.messages.erase(chat.messages.size() - 1);
  }
  return answer;
}

std::vector<int32_t> prompt_ids(Record record, const TextFormat& format, const DatasetOptions& options, bool raw) {
  std::vector<int32_t> ids = unchecked_prompt_ids(std::move(record), format, raw);
  if (ids.empty()) throw InputError("the prompt is empty");
  if (std::ssize(ids) >= options.model_length)
    throw InputError("the prompt has {} tokens, but the model takes {}", ids.size(), options.model_length);
  if (std::ranges::any_of(ids, [&](int32_t id) { return id < 0 || id >= options.vocabulary_size; }))
    throw InputError("the prompt has a token outside the model's vocabulary of {}", options.vocabulary_size);
  return ids;
}

Prompts read_prompts(const std::vector<std::string>& sources, const TextFormat& format, const DatasetOptions& options,
                     bool raw) {
  const Columns named({options.columns, options.prompt_template, options.completion_template, options.ignore_columns});
  const Columns usual({.ignored = options.ignore_columns});
  const auto is_known = [&](std::string_view name) {
    return named.is_known(name) || (options.columns_are_optional && usual.is_known(name));
  };
  Prompts prompts{.files = find_files(sources, options.split)};
  for (const fs::path& file : prompts.files) {
    const auto reader = open_rows(file, {.is_known = is_known, .encoding = options.encoding, .has_skip_flag = false});
    const Columns* columns = nullptr;
    while (std::optional<Row> row = reader->next()) {
      try {
        if (columns == nullptr)
          columns =
              options.columns_are_optional && named.yields_to(usual, row->columns, Wanted::kPrompt) ? &usual : &named;
        Json prepared = row->columns;
        columns->prepare(prepared, Wanted::kPrompt);
        const Layout& layout = columns->recognise(prepared, Wanted::kPrompt);
        prompts.ids.push_back(
            prompt_ids(read_record(prepared, layout, *columns, Wanted::kPrompt), format, options, raw));
      } catch (const InputError& error) {
        throw InputError("{}: {}", row->place, error.what());
      }
      prompts.rows.push_back(std::move(row->columns));
    }
  }
  if (prompts.rows.empty()) throw InputError("{}: has no rows", prompts.files.front().string());
  return prompts;
}

}  // namespace graft::data
