#include "data/shapes/preferences.h"

#include "base/spelling.h"
#include "data/shapes/implicit_prompts.h"
#include "data/shapes/metadata.h"

namespace graft::data {
namespace {

using Sides = std::array<Field, 2>;  // The chosen answer's column, and then the rejected one's.

void erase_columns(Json& row, std::initializer_list<std::string_view> names) {
  for (Field& field : row.get_ref<Json::object_t&>()) {
    if (is_one_of(trimmed(field.first), names)) field.second = nullptr;
  }
}

bool is_openai_input(const Json& value) { return value.is_object() && value.contains("messages"); }

// A table holds turns as JSON text.
Field with_turns_unpacked(const Field& field) {
  if (!field.second.is_string()) return field;
  const std::string_view text = trimmed(field.second.get_ref<const std::string&>());
  if (!text.starts_with('[') && !text.starts_with('{')) return field;
  try {
    const Json parsed = unpacked(field);
    return holds_turns(parsed) || is_openai_input(parsed) ? Field(field.first, parsed) : field;
  } catch (const InputError&) {  // It is an answer that only starts like JSON.
    return field;
  }
}

// OpenAI's preference format keeps the chat and its tools in an object.
void lift_openai_input(Json& row) {
  const Field* input = find_value(row, {"input"});
  const Json members = input == nullptr ? Json() : with_turns_unpacked(*input).second;
  if (!is_openai_input(members)) return;
  row[input->first] = nullptr;
  for (const auto& [name, value] : members.items()) {
    if (find_value(row, {name}) != nullptr)
      throw InputError("has {0:?} both in \"input\" and beside it; keep one", name);
    if (name != "parallel_tool_calls") row[name] = value;
  }
}

bool is_whole_chat(const Field& side, const IgnoredColumns& ignored) {
  if (!side.second.is_array() || !holds_turns(side.second)) return false;
  Conversation turns;
  turns.add_turns(side, ignored);
  return !text::has_role(turns.chat.messages.at(0), "assistant");
}

std::vector<JudgedAnswer> read_each(const Json& row, const Sides& sides, Layout layout, std::string Layout::* part,
                                    const Columns& columns) {
  std::vector<JudgedAnswer> answers;
  for (const auto& [name, value] : sides) {
    Json own = row;
    own[name] = value;
    layout.*part = name;
    answers.push_back({read_record(own, layout, columns), answers.empty()});
  }
  return answers;
}

// Leaves trained only the answers from message `first` on.
void train_only_from(Conversation& conversation, size_t first) {
  const Json& messages = conversation.chat.messages;
  for (size_t index = 0, answer = 0; index < first; ++index) {
    if (text::has_role(messages[index], "assistant")) conversation.masks[answer++] = {.trained = false};
  }
}

// Both answers are whole chats, and their prompt is the turns that they share.
std::vector<JudgedAnswer> read_whole_chats(Json row, const Sides& sides, const Columns& columns) {
  std::vector<Field> prompts;
  while (const Layout* layout = columns.recognise_prompt(row)) {
    const Field* field = find_value(row, {layout->main});
    prompts.push_back(with_turns_unpacked(*field));
    row[field->first] = nullptr;
  }
  std::vector<JudgedAnswer> answers =
      read_each(row, sides, {.shape = Shape::kChat, .system = "system", .tools = "tools"}, &Layout::main, columns);
  auto& chosen = std::get<Conversation>(answers[0].record);
  auto& rejected = std::get<Conversation>(answers[1].record);

  std::vector<std::string_view> texts;
  add_texts(chosen.chat.messages, texts);
  add_texts(rejected.chat.messages, texts);
  for (const auto& [name, value] : prompts) {
    if (columns.ignored().allows_all() || only_repeats(value, texts)) continue;
    throw UnreadPart("{:?} and {:?} are whole chats, which don't hold the text of {:?}. To train without it, give {}",
                     sides[0].first, sides[1].first, name, columns.ignored().option_with({name}));
  }

  const Json &left = chosen.chat.messages, &right = rejected.chat.messages;
  if (left == right) return answers;
  size_t shared = 0;
  while (shared < std::min(left.size(), right.size()) && left[shared] == right[shared]) ++shared;
  for (const Json* messages : {&left, &right}) {
    if (shared < messages->size() && text::has_role((*messages)[shared], "assistant")) continue;
    throw InputError("{:?} and {:?} part at turn {}, which isn't an answer in both, so they don't answer one prompt",
                     sides[0].first, sides[1].first, shared + 1);
  }
  train_only_from(chosen, shared);
  train_only_from(rejected, shared);
  return answers;
}

// Both answers are texts that start with their prompt.
std::vector<JudgedAnswer> read_whole_texts(Json row, const Sides& sides, const Columns& columns, bool has_template) {
  const std::string chosen = text_of(sides[0]), rejected = text_of(sides[1]);
  if (const Json left = transcript_turns(chosen), right = transcript_turns(rejected);
      has_template && !left.empty() && !right.empty())
    return read_whole_chats(std::move(row), {{{sides[0].first, left}, {sides[1].first, right}}}, columns);

  const size_t cut = shared_prompt_length(chosen, rejected);
  if (trimmed(chosen.substr(0, cut)).empty()) {
    throw InputError(
        "{:?} and {:?} don't start with the same prompt, and the row has no other; name its column with {}",
        sides[0].first, sides[1].first, spell("columns", "prompt=COLUMN"));
  }
  row["prompt"] = chosen.substr(0, cut);
  const Sides rests = {{{sides[0].first, chosen.substr(cut)}, {sides[1].first, rejected.substr(cut)}}};
  std::vector<JudgedAnswer> answers = read_each(
      row, rests, {.shape = Shape::kPair, .main = "prompt", .takes_context = false}, &Layout::answer, columns);
  for (JudgedAnswer& answer : answers) {
    Conversation::Joining& joining = std::get<Conversation>(answer.record).joining;
    if (joining != Conversation::Joining::kNeedsTemplate) joining = Conversation::Joining::kPlainText;
  }
  return answers;
}

std::vector<JudgedAnswer> read_token_ids(const Field& prompt, const Sides& sides) {
  std::vector<JudgedAnswer> answers;
  for (const Field& side : sides) {
    Example example{integers_of(prompt)};
    example.labels.assign(example.ids.size(), kIgnored);
    const std::vector<int32_t> ids = integers_of(side);
    if (example.ids.empty() || ids.empty()) throw InputError("{:?} is empty", ids.empty() ? side.first : prompt.first);
    example.append({ids, ids}, 0, std::ssize(ids));
    answers.push_back({std::move(example), answers.empty()});
  }
  return answers;
}

}  // namespace

std::vector<JudgedAnswer> read_pair(Json row, const Columns& columns, bool has_template) {
  const Field* chosen = columns.find(row, PreferencePart::kChosen);
  const Field* rejected = columns.find(row, PreferencePart::kRejected);
  if (chosen == nullptr && rejected == nullptr) return {};
  if (chosen == nullptr || rejected == nullptr) {
    throw InputError("has {:?}, but its {} answer is missing or empty; correct or remove the row",
                     (chosen != nullptr ? chosen : rejected)->first, chosen != nullptr ? "rejected" : "chosen");
  }
  if (columns.has_completion_template()) {
    throw UnreadPart("a pair has two answers, so {} can't make them; name their columns with {}",
                     spell("completion-template"), spell("columns", "chosen=COLUMN,rejected=COLUMN"));
  }
  const Sides sides = {with_turns_unpacked(*chosen), with_turns_unpacked(*rejected)};
  for (const auto& [name, value] : sides) {
    if (has_no_members(value) && !value.is_string()) throw InputError("{:?} is empty; correct or remove the row", name);
    row[name] = nullptr;
  }
  if (same_name(sides[0].first, "chosen_ids")) {
    if (const Field* prompt = find_value(row, {"prompt_ids"})) return read_token_ids(*prompt, sides);
    throw InputError("has {:?}, but no \"prompt_ids\"", sides[0].first);
  }
  // Beside a pair, a third answer is only where the pair came from.
  erase_columns(row, {"output", "response", "completion", "answer", "solution"});
  lift_openai_input(row);

  const bool is_whole = is_whole_chat(sides[0], columns.ignored());
  if (is_whole != is_whole_chat(sides[1], columns.ignored()))
    throw InputError("only one of {:?} and {:?} is a whole chat; write both alike", sides[0].first, sides[1].first);
  if (is_whole) return read_whole_chats(std::move(row), sides, columns);
  const Layout* found = columns.recognise_prompt(row);
  if (found == nullptr || (found->shape != Shape::kPair && found->shape != Shape::kChat)) {
    if (holds_turns(sides[0].second)) columns.recognise(Json::object(), Wanted::kPrompt);  // It throws, with advice.
    return read_whole_texts(std::move(row), sides, columns, has_template);
  }
  Layout layout = *found;
  layout.shape = Shape::kPair;
  layout.reasoning.clear();
  layout.continues_prompt = same_name(layout.main, "prompt");
  const Field prompt = with_turns_unpacked(*find_value(row, {layout.main}));
  row[prompt.first] = prompt.second;
  return read_each(row, sides, layout, &Layout::answer, columns);
}

JudgedAnswer read_labelled_answer(Json row, const Columns& columns) {
  const Field* label = columns.find(row, PreferencePart::kLabel);
  if (label == nullptr) {
    throw InputError(R"(no "label", and no "chosen" and "rejected", in a row with {}; name the column with {})",
                     list_columns(row), spell("columns", "label=COLUMN"));
  }
  const std::optional<bool> is_good = truth_of(label->second);
  if (!is_good) throw InputError("{:?} must be true or false, or 1 or 0; correct or remove the row", label->first);
  row[label->first] = nullptr;
  const Layout& layout = columns.recognise(row);
  JudgedAnswer answer{read_record(row, layout, columns), *is_good};
  // The label judges the reply to the last question, and not the turns that led up to it.
  if (layout.shape == Shape::kChat) {
    auto& conversation = std::get<Conversation>(answer.record);
    size_t first = conversation.chat.messages.size();
    while (first > 0 && !text::has_role(conversation.chat.messages[first - 1], "user")) --first;
    train_only_from(conversation, first);
  }
  return answer;
}

}  // namespace graft::data
