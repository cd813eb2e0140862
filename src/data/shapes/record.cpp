#include "data/shapes/record.h"

#include <cmath>
#include <limits>

#include "base/spelling.h"
#include "data/shapes/content_parts.h"
#include "data/shapes/metadata.h"
#include "data/shapes/unread_columns.h"

namespace graft::data {
namespace {

// A row that remembers which of its columns were used, and the text that they held.
class TrackedRow {
 public:
  TrackedRow(const Json& row, const Columns& columns, Wanted wanted) : row_(row), columns_(columns), wanted_(wanted) {
    for (const Field& field : row.get_ref<const Json::object_t&>()) {
      if (!is_empty(field.second) && !columns.is_read_by_template(field.first)) unread_.push_back(&field);
    }
  }

  const IgnoredColumns& ignored() const { return columns_.ignored(); }

  bool prompts_only() const { return wanted_ == Wanted::kPrompt; }

  // Returns one of the layout's required columns, and marks it as read.
  const Field& take(std::string_view name) { return use(find_value(row_, {name})); }
  // Returns the first unread column that has one of these names, and marks it as read. Returns null if there is none.
  const Field* take_optional(std::initializer_list<std::string_view> names) {
    if (unread_.empty()) return nullptr;
    for (const std::string_view name : names) {
      const Field* field = name.empty() ? nullptr : find_value(row_, {name});
      if (std::ranges::count(unread_, field) > 0) return &use(field);
    }
    return nullptr;
  }
  void put_back(const Field& field) {
    std::erase(used_, &field);
    unread_.push_back(&field);
  }
  // Whether the row's own "weight" or the like lets it be trained.
  bool take_training_mark() {
    Json marks;
    for (const Field* field : std::vector(unread_)) {
      if (is_one_of(trimmed(field->first), {"weight", "loss_weight", "train"})) marks[field->first] = use(field).second;
    }
    return marks.is_null() || read_training_mark(marks, ignored()).value_or(true);
  }

  void check_nothing_is_lost(const Layout& layout, bool ends_in_answer) const {
    if (unread_.empty() || prompts_only()) return;
    RowUse use{layout, unread_, {}, ends_in_answer};
    for (const Field* field : used_) add_texts(field->second, use.texts);
    check_unread_columns(use, row_, ignored());
  }

 private:
  const Field& use(const Field* field) {
    std::erase(unread_, field);
    used_.push_back(field);
    return *field;
  }

  const Json& row_;
  const Columns& columns_;
  Wanted wanted_;
  std::vector<const Field*> unread_;
  std::vector<const Field*> used_;
};

Example read_tokens(TrackedRow& row, const Layout& layout) {
  const Field& ids_field = row.take(layout.main);
  const std::vector<int32_t> ids = integers_of(ids_field);
  const auto beside_ids = [&](const Field& field) {
    std::vector<int32_t> values = integers_of(field);
    if (values.size() == ids.size()) return values;
    throw InputError("{:?} has {} entries and {:?} has {}; they must be the same length", field.first, values.size(),
                     ids_field.first, ids.size());
  };
  const Field* labels_field = row.take_optional({layout.labels});
  std::vector<int32_t> labels = labels_field != nullptr ? beside_ids(*labels_field) : ids;
  while (const Field* field = row.take_optional({"completion_mask", "assistant_masks", "assistant_mask", "loss_mask",
                                                 "label_mask", "labels_mask", "response_mask"})) {
    const std::vector<int32_t> mask = beside_ids(*field);
    for (size_t at = 0; at < ids.size(); ++at) {
      if (mask[at] != 0 && mask[at] != 1)
        throw InputError("{:?}[{}] is {}, but must be 0 or 1", field->first, at, mask[at]);
      if (mask[at] == 0) labels[at] = kIgnored;
    }
  }
  const Field* attention = row.take_optional({"attention_mask"});
  const std::vector<int32_t> attended = attention != nullptr ? beside_ids(*attention) : std::vector(ids.size(), 1);
  Example example;
  for (size_t at = 0; at < ids.size(); ++at) {
    if (attended[at] == 0) continue;  // Padding.
    example.ids.push_back(ids[at]);
    example.labels.push_back(labels[at]);
  }
  // Positions that count up from 0 are what the row gets anyway. Any others leave the column unread.
  if (const Field* field = row.take_optional({"position_ids"})) {
    const std::vector<int32_t> positions = beside_ids(*field);
    for (size_t at = 0, expected = 0; at < ids.size(); ++at) {
      if (attended[at] == 0 || std::cmp_equal(positions[at], expected++)) continue;
      row.put_back(*field);
      break;
    }
  }
  return example;
}

void add_prompt(Conversation& conversation, TrackedRow& row, const Layout& layout) {
  const Field& prompt = row.take(layout.main);
  if (holds_turns(prompt.second)) {
    conversation.add_turns(prompt, row.ignored());
    for (text::AnswerMask& mask : conversation.masks) mask.trained = false;  // Earlier answers are part of the prompt.
    return;
  }
  std::string text = text_of(prompt);
  while (const Field* more = row.take_optional({layout.input, layout.takes_context ? "context" : ""})) {
    if (more->second.is_array()) {  // Retrieved passages.
      for (const Json& passage : more->second) text += (text.empty() ? "" : "\n\n") + text_of({more->first, passage});
    } else {
      text += (text.empty() ? "" : "\n\n") + text_of(*more);
    }
  }
  if (trimmed(text).empty() && conversation.chat.messages.empty()) {
    throw InputError("{:?} is empty; correct or remove the row, or train answers that have no prompt with {}",
                     prompt.first, spell("columns", "text=" + layout.answer));
  }
  conversation.add_turn("user", std::move(text));
}

void add_pair(Conversation& conversation, TrackedRow& row, const Layout& layout) {
  const size_t system_turns = conversation.chat.messages.size();
  if (const Field* history = row.take_optional({layout.history}); history && !has_no_members(history->second))
    conversation.add_turns(*history, row.ignored());
  add_prompt(conversation, row, layout);
  if (row.prompts_only()) return;
  const Field& answer = row.take(layout.answer);
  if (holds_turns(answer.second)) return conversation.add_turns(answer, row.ignored());

  const Field* reasoning = row.take_optional({layout.reasoning, text::kReasoningKey, "thinking"});
  if (reasoning == nullptr) {
    conversation.add_turn("assistant", text_of(answer));
  } else {
    const Json turn = {{"role", "assistant"}, {"content", text_of(answer)}, {text::kReasoningKey, text_of(*reasoning)}};
    conversation.add_turns({answer.first, turn}, row.ignored());
  }
  const Json& messages = conversation.chat.messages;
  if (messages.size() == system_turns + 2 && !messages.back().contains(text::kReasoningKey))
    conversation.joining =
        layout.continues_prompt ? Conversation::Joining::kAsWritten : Conversation::Joining::kOnNewLine;
}

void add_template_arguments(Conversation& conversation, TrackedRow& row) {
  if (const Field* documents = row.take_optional({"documents"}))
    conversation.chat.arguments["documents"] = unpacked(*documents);
  if (const Field* arguments = row.take_optional({"chat_template_kwargs"})) conversation.add_arguments(*arguments);
}

void check_answers(const Conversation& conversation) {
  auto mask = conversation.masks.begin();
  for (const Json& message : conversation.chat.messages) {
    if (!text::has_role(message, "assistant") || !(mask++)->trained || message.contains("tool_calls")) continue;
    if (trimmed(message["content"].get_ref<const std::string&>()).empty()) {
      throw InputError(
          "an answer is empty, which would teach the model to say nothing; correct the row, or leave such rows out "
          "with {}",
          spell("skip-bad-rows"));
    }
  }
}

Conversation read_conversation(TrackedRow& row, const Layout& layout) {
  Conversation conversation;
  const Field* system = row.take_optional({layout.system});
  if (system == nullptr) system = row.take_optional(kSystemColumns);
  if (system != nullptr) conversation.add_turn("system", read_content(*system, row.ignored()).text);
  if (layout.shape == Shape::kPair) {
    add_pair(conversation, row, layout);
  } else {
    conversation.add_turns(row.take(layout.main), row.ignored());
  }
  if (Json& messages = conversation.chat.messages;
      system != nullptr && messages.size() > 1 && text::has_role(messages[1], "system")) {
    if (messages[1]["content"] != messages[0]["content"]) row.put_back(*system);  // The chat's differs.
    messages.erase(0);
  }
  while (const Field* tools = row.take_optional({layout.tools, "functions", "toolConfig"}))
    conversation.set_tools(*tools);
  add_template_arguments(conversation, row);
  // Ignoring "tools" drops the tools whatever their column is called.
  if (row.ignored().names("tools")) conversation.chat.tools = nullptr;
  if (!row.take_training_mark()) conversation.masks.assign(conversation.masks.size(), {.trained = false});
  return conversation;
}

}  // namespace

std::vector<int32_t> integers_of(const Field& field) {
  const auto& [name, stored] = field;
  const bool is_packed = stored.is_string() && trimmed(stored.get_ref<const std::string&>()).starts_with('[');
  const Json parsed = is_packed ? parse_embedded_json(text_of(field), fmt::format("{:?}", name)) : Json();
  const Json& list = is_packed ? parsed : stored;
  if (!list.is_array()) throw InputError("{:?} is {}, but must be a list of integers", name, describe(list));
  std::vector<int32_t> integers;
  integers.reserve(list.size());
  for (const Json& item : list) {
    const double value = item.is_number() ? item.get<double>() : item.is_boolean() ? item.get<bool>() : NAN;
    if (value != std::trunc(value) || std::abs(value) > std::numeric_limits<int32_t>::max()) {
      throw InputError("{:?}[{}] is {}, but must be a 32-bit integer", name, integers.size(),
                       item.is_number() ? item.dump() : std::string(describe(item)));
    }
    integers.push_back(static_cast<int32_t>(value));
  }
  return integers;
}

bool holds_turns(const Json& value) {
  const Json& first = value.is_array() && !value.empty() ? value[0] : value;
  return first.is_object() && find_value(first, {"role", "from", "speaker"}) != nullptr;
}

Record read_record(const Json& row, const Layout& layout, const Columns& columns, Wanted wanted) {
  TrackedRow tracked(row, columns, wanted);
  if (layout.shape == Shape::kChat || layout.shape == Shape::kPair) {
    Conversation conversation = read_conversation(tracked, layout);
    tracked.check_nothing_is_lost(layout, text::has_role(conversation.chat.messages.back(), "assistant"));
    if (wanted == Wanted::kAnswer) check_answers(conversation);
    return conversation;
  }
  Record record =
      layout.shape == Shape::kText ? Record(text_of(tracked.take(layout.main))) : read_tokens(tracked, layout);
  if (wanted == Wanted::kAnswer && !tracked.take_training_mark()) record = Example();
  tracked.check_nothing_is_lost(layout, true);
  return record;
}

}  // namespace graft::data
