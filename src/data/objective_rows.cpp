#include "data/objective_rows.h"

#include "base/spelling.h"
#include "data/prompts.h"
#include "data/reward_inputs.h"
#include "data/shapes/content_parts.h"
#include "data/shapes/preferences.h"

namespace graft::data {
namespace {

bool trains_the_same(const Example& left, const Example& right) {
  const auto up_to_last_target = [](const Example& example) {
    std::vector<int32_t> labels = example.labels;
    while (!labels.empty() && labels.back() == kIgnored) labels.pop_back();
    return std::pair(std::vector(example.ids.begin(), example.ids.begin() + std::ssize(labels)), labels);
  };
  return up_to_last_target(left) == up_to_last_target(right);
}

// A pair that is left with an empty answer or two equal ones has nothing to teach, and gets no trained token.
Example join_pair(const Example& chosen, const Example& rejected, bool learns_prompt) {
  Example pair;
  if (chosen.trained_tokens() == 0 || rejected.trained_tokens() == 0 || trains_the_same(chosen, rejected)) return pair;
  if (learns_prompt) {
    const Example first = std::ranges::min(chosen.sequences(), {}, &Example::first_trained);
    Example prompt = first.context(first.first_trained());
    std::copy(prompt.ids.begin() + 1, prompt.ids.end(), prompt.labels.begin() + 1);
    pair.add_answer(prompt, kLearnedPrompt);
  }
  pair.add_answer(chosen, kChosen);
  pair.add_answer(rejected, kRejected);
  return pair;
}

EncodedRow encode_judged(Json row, const Columns& columns, const TextFormat* format, const DatasetOptions& options,
                         PromptEncoder& prompts) {
  columns.prepare(row);
  std::vector<JudgedAnswer> answers = read_pair(row, columns, format != nullptr && format->chat_template);
  if (answers.empty() && options.kind != RowKind::kJudgedAnswers) {
    if (columns.find(row, PreferencePart::kLabel) != nullptr)
      throw InputError("the row has one answer and a label, not a pair; such rows are for {}",
                       spell("objective", "kto"));
    throw InputError(R"(no "chosen" and "rejected" in a row with {}; name their columns with {})", list_columns(row),
                     spell("columns", "chosen=COLUMN,rejected=COLUMN"));
  }
  if (answers.empty()) answers.push_back(read_labelled_answer(std::move(row), columns));

  EncodedRow encoded;
  for (auto& [record, is_good] : answers) {
    if (std::holds_alternative<std::string>(record))
      throw InputError("plain text has no answer to judge; give a prompt and a completion");
    const EncodedRecord own = encode_record(std::move(record), format, options, TextKind::kRow, prompts);
    encoded.was_cut |= own.was_cut;
    encoded.examples.emplace_back().add_answer(own.examples.at(0), is_good ? kChosen : kRejected);
  }
  if (options.kind != RowKind::kJudgedAnswers)
    encoded.examples = {
        join_pair(encoded.examples[0], encoded.examples[1], options.kind == RowKind::kPairsWithPrompts)};
  return encoded;
}

bool is_json(const Json& value) {
  return value.is_structured() ? std::all_of(value.begin(), value.end(), is_json) : !value.is_binary();
}

RewardInputs reward_inputs_of(const Json& row, const Layout& layout, Record record) {
  RewardInputs inputs{.columns = Json::object()};
  for (const Field& field : row.get_ref<const Json::object_t&>()) {
    if (!is_rendered_column(field.first))
      append_member(inputs.columns, field.first, is_json(field.second) ? field.second : Json());
  }
  if (const auto* text = std::get_if<std::string>(&record)) inputs.prompt = *text;
  if (auto* conversation = std::get_if<Conversation>(&record)) {
    text::Chat& chat = conversation->chat;
    if (const std::optional<std::string> answer = take_last_answer(chat)) inputs.answer = *answer;
    const bool is_chat = layout.shape == Shape::kChat || holds_turns(find_value(row, {layout.main})->second);
    inputs.prompt = is_chat ? chat.messages : chat.messages.back()["content"];
  }
  const Field* answer = layout.answer.empty() ? nullptr : find_value(row, {layout.answer});
  if (answer == nullptr && inputs.answer.is_null())
    answer = find_value(row, {"answer", "solution", "completion", "ground_truth", "target", "label"});
  if (answer == nullptr) return inputs;
  if (holds_turns(answer->second)) {
    Conversation turns;
    turns.add_turns(*answer);
    if (const std::optional<std::string> text = take_last_answer(turns.chat)) inputs.answer = *text;
  } else if (is_json(answer->second)) {
    inputs.answer = answer->second.is_structured() ? answer->second.dump() : text_of(*answer);
  }
  return inputs;
}

// A prompt is never cut, since the model would then answer another question. One that leaves no room is dropped.
EncodedRow encode_prompt_row(const Json& row, const Columns& columns, const TextFormat* format,
                             DatasetOptions options) {
  if (format == nullptr)
    throw UnreadPart(
        "the row is a prompt, but the model has no tokenizer to say where an answer ends; add its tokenizer.json");
  for (const Field& field : row.get_ref<const Json::object_t&>()) {
    if (!is_media_name(trimmed(field.first)) || has_no_members(field.second) || columns.ignored().allows_all())
      continue;
    throw UnreadPart("the column {:?} would be left out, since a prompt can hold only text. To train without, give {}",
                     field.first, columns.ignored().option_with({field.first}));
  }
  const Layout& layout = columns.recognise(row, Wanted::kPrompt);
  const Record record = read_record(row, layout, columns, Wanted::kPrompt);
  const int64_t limit = std::min(options.length_limit(), options.model_length);
  if (options.max_length) options.model_length = INT32_MAX;
  const Example prompt{prompt_ids(record, *format, options)};
  if (prompt.size() >= limit) return {{.examples = {Example()}, .was_cut = true}};
  return {{.examples = {prompt.context(prompt.size())}},
          nullptr,
          /*is_prompt=*/true,
          options.kind == RowKind::kPrompts ? reward_inputs_of(row, layout, record).text() : ""};
}

// Whether a prepared row has a prompt and nothing that answers it.
bool is_only_a_prompt(const Json& row, const Columns& columns) {
  const Layout* layout = columns.recognise_prompt(row);
  if (layout == nullptr || (layout->shape != Shape::kPair && layout->shape != Shape::kChat)) return false;
  if (columns.find(row, PreferencePart::kChosen) != nullptr) return false;
  if (find_value(row, {layout->answer, "output", "response", "completion", "solution", "answer"}) != nullptr)
    return false;
  if (layout->shape == Shape::kPair) return true;
  const Record record = read_record(row, *layout, columns, Wanted::kPrompt);
  return !text::has_role(std::get<Conversation>(record).chat.messages.back(), "assistant");
}

}  // namespace

EncodedRow encode_row(Json row, const Columns& columns, const TextFormat* format, const DatasetOptions& options,
                      TextKind text_kind, PromptEncoder& prompts) {
  if (is_preference(options.kind)) return encode_judged(std::move(row), columns, format, options, prompts);
  columns.prepare(row);
  if (options.kind == RowKind::kPrompts ||
      (options.kind == RowKind::kAnswersOrPrompts && is_only_a_prompt(row, columns)))
    return encode_prompt_row(row, columns, format, options);
  const Layout& layout = columns.recognise(row);
  if (layout.shape != Shape::kText) text_kind = TextKind::kRow;
  return {encode_record(read_record(row, layout, columns), format, options, text_kind, prompts), &layout};
}

}  // namespace graft::data
