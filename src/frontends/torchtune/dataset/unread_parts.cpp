#include "frontends/torchtune/dataset/unread_parts.h"

#include "data/shapes/unread_columns.h"

namespace graft::torchtune {
namespace {

bool may_go_unread(const data::Field& field, const DatasetSettings& dataset) {
  return dataset.ignored.allows_all() || dataset.ignored.names(field.first) || data::has_no_members(field.second);
}

[[noreturn]] void refuse_unread_part(std::string_view kind, const std::string& name, const DatasetSettings& dataset) {
  throw InputError(
      "the {} {:?} is part of what the row means, but this data set's builder would leave it out. Use `graft train`, "
      "which reads more; or to train without it, add it to {}.ignore_columns=[...]",
      kind, name, dataset.source.key);
}

// `graft train` hands these to the chat template, and torchtune's layout has no place for them.
bool is_for_the_template(std::string_view name) {
  return data::is_one_of(name, {"tools", "functions", "documents", "chat_template_kwargs"});
}

}  // namespace

void check_unread_columns(const Json& row, const std::vector<std::string>& read_columns, const std::vector<Turn>& turns,
                          const DatasetSettings& dataset) {
  if (dataset.has_column_map) return;
  const data::Layout layout{.shape = dataset.is_chat() ? data::Shape::kChat : data::Shape::kPair};
  data::RowUse use{.layout = layout, .ends_in_answer = turns.back().role == "assistant"};
  for (const Turn& turn : turns) use.texts.insert(use.texts.end(), turn.parts.begin(), turn.parts.end());
  // Another column may repeat the parts of a prompt one by one, as Alpaca's `text` does.
  for (const std::string& name : read_columns) {
    if (row.contains(name) && row[name].is_string()) use.texts.emplace_back(row[name].get_ref<const std::string&>());
  }
  for (const data::Field& field : row.get_ref<const Json::object_t&>()) {
    if (std::ranges::count(read_columns, field.first) > 0 || may_go_unread(field, dataset)) continue;
    if (is_for_the_template(field.first)) refuse_unread_part("column", field.first, dataset);
    use.unread = {&field};
    try {
      data::check_unread_columns(use, row, {});
    } catch (const data::UnreadPart&) {  // Its message suggests options that only `graft train` has.
      refuse_unread_part("column", field.first, dataset);
    }
  }
}

void check_unread_keys(const Json& message, const DatasetSettings& dataset) {
  for (const data::Field& field : message.get_ref<const Json::object_t&>()) {
    const bool has_content =
        is_for_the_template(field.first) ||
        data::is_one_of(field.first, {"tool_calls", "function_call", "reasoning_content", "reasoning", "thinking",
                                      "context", "refusal", "image", "images"});
    if (has_content && !field.second.is_boolean() && !may_go_unread(field, dataset))
      refuse_unread_part("key of a turn", field.first, dataset);
  }
}

}  // namespace graft::torchtune
