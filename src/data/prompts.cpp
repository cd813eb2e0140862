#include "data/prompts.h"

#include "base/log.h"
#include "base/spelling.h"
#include "data/exchange_tokens.h"
#include "data/shapes/record.h"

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

std::vector<int32_t> prompt_ids(Record record, const TextFormat& format, bool raw) {
  if (auto* tokens = std::get_if<Example>(&record)) return before_last_answer(std::move(*tokens));
  text::Chat chat;
  if (auto* conversation = std::get_if<Conversation>(&record)) {
    chat = std::move(conversation->chat);
  } else {
    chat.messages.push_back({{"role", "user"}, {"content", std::get<std::string>(record)}});
  }
  while (!chat.messages.empty() && text::has_role(chat.messages.back(), "assistant"))
    chat.messages.erase(chat.messages.size() - 1);
  if (chat.messages.empty()) throw InputError("the row has no prompt");
  if (!raw) return encode_prompt(format, std::move(chat));
  if (chat.messages.size() > 1 || !chat.tools.is_null())
    throw InputError("the row is a chat, which needs the chat template; leave out {}", spell("raw"));
  const auto text = chat.messages[0]["content"].get<std::string>();
  return format.tokenizer.encode(text, text::Tokenizer::Specials::kAutomatic).ids;
}

Record prompt_record(Json row, const Columns& columns) {
  columns.prepare(row);
  return read_record(row, columns.recognise(row), columns);
}

}  // namespace

Prompts read_prompts(const std::vector<std::string>& sources, const TextFormat& format, const DatasetOptions& options,
                     bool raw) {
  const Columns named({options.columns, options.prompt_template, options.completion_template, options.ignore_columns,
                       /*prompts_only=*/true});
  const Columns usual({.ignored = options.ignore_columns, .prompts_only = true});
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
          columns = options.columns_are_optional && named.yields_to(usual, row->columns) ? &usual : &named;
        std::vector<int32_t> ids = prompt_ids(prompt_record(row->columns, *columns), format, raw);
        if (ids.empty()) throw InputError("the prompt is empty");
        if (std::ssize(ids) >= options.model_length)
          throw InputError("the prompt has {} tokens, but the model takes {}", ids.size(), options.model_length);
        if (std::ranges::any_of(ids, [&](int32_t id) { return id < 0 || id >= options.vocabulary_size; }))
          throw InputError("the prompt has a token outside the model's vocabulary of {}", options.vocabulary_size);
        prompts.ids.push_back(std::move(ids));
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
