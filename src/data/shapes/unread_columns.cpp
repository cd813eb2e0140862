#include "data/shapes/unread_columns.h"

#include <fmt/ranges.h>

#include "base/spelling.h"
#include "data/shapes/content_parts.h"
#include "data/shapes/metadata.h"

namespace graft::data {
namespace {

bool is_answer_name(std::string_view name) {
  return is_one_of(name, {"response", "completion", "output", "answer", "solution", "target"});
}

// Whether this column, such as KTO's label, marks the row's answer as an example of what not to say.
bool marks_answer_as_bad(const Field& field) {
  const auto& [name, value] = field;
  if (!is_one_of(trimmed(name), {"label", "kto_tag", "desirable", "is_good", "correct", "is_correct", "accepted"}))
    return false;
  const std::string_view text = value.is_string() ? trimmed(value.get_ref<const std::string&>()) : "";
  return truth_of(value) == false || value == -1 || is_one_of(text, {"bad", "rejected", "undesirable", "incorrect"});
}

// Whether leaving this column out would change the row's meaning. A chat and a list of tokens are complete by
// themselves, so only a few columns could add to them.
bool would_change(const Field& field, const RowUse& use) {
  const std::string_view name = trimmed(field.first);
  if (use.layout.shape == Shape::kTokens) {
    return is_media_name(name) || is_one_of(name, {"seq_lengths", "cu_seqlens", "position_ids"}) ||
           (field.second.is_array() && is_one_of(name, {"label", "label_ids", "target_ids", "mask", "weights"}));
  }
  if (is_media_name(name)) return true;
  if (use.layout.shape == Shape::kChat) {
    const bool adds_to_chat =
        is_one_of(name, {"context", "passage", "document", "history", "input", "instruction", "reasoning",
                         "reasoning_content", "thinking", "choices", "options", "loss_mask", "mask"}) ||
        is_one_of(name, kSystemColumns) || (!use.ends_in_answer && is_answer_name(name));
    return adds_to_chat && !only_repeats(field.second, use.texts);
  }
  // A document's title describes it, but its label is what was to be learned, even if the text has that word.
  if (use.layout.shape == Shape::kText && is_one_of(name, {"title", "label"})) return same_name(name, "label");
  const bool marks_answer_as_good = field.second == true && is_one_of(name, {"label", "kto_tag", "correct"});
  return !marks_answer_as_good && !is_metadata(field) && !only_repeats(field.second, use.texts);
}

bool is_identifier(std::string_view name) {
  const auto is_letter = [](char letter) { return letter == '_' || (lower(letter) >= 'a' && lower(letter) <= 'z'); };
  const auto may_follow = [&](char letter) { return is_letter(letter) || (letter >= '0' && letter <= '9'); };
  return !name.empty() && is_letter(name.front()) && std::ranges::all_of(name, may_follow);
}

std::string printed_by_template(const std::string& column) {
  return fmt::format("{{{{ {} }}}}", is_identifier(column) ? column : fmt::format("row[{}]", Json(column).dump()));
}

// Returns a sentence with the options that would put the columns to use, or "" if there are none.
std::string way_to_use(const std::vector<std::string>& names, const RowUse& use, const Json& row) {
  const Layout& layout = use.layout;
  const auto as_answer = [&](const std::string& answer) {
    return fmt::format("To train it as the answer, give {}. ",
                       spell("columns", shell_quoted(fmt::format("prompt={},completion={}", layout.main, answer))));
  };
  if (std::ranges::any_of(names, is_media_name)) return "Only text can be trained on. ";
  if (layout.shape == Shape::kText) return as_answer(names.front());
  if (layout.shape == Shape::kChat && is_answer_name(names.front())) return as_answer(names.front());
  if (layout.shape != Shape::kPair) return "";
  if (is_rendered_column(layout.main)) return fmt::format("To use it, name it in {}. ", spell("prompt-template"));
  std::string prompt = printed_by_template(layout.main);
  for (const std::string& column : {layout.input, std::string(layout.takes_context ? "context" : "")}) {
    if (!column.empty() && find_value(row, {column}) != nullptr) prompt += " " + printed_by_template(column);
  }
  for (const std::string& name : names) prompt += fmt::format(" {}: {}", name, printed_by_template(name));
  return fmt::format("To add to the prompt, give {}. ", spell("prompt-template", shell_quoted(prompt)));
}

}  // namespace

void refuse_preferences(const Json& row, const RowUse* use, const IgnoredColumns& ignored) {
  std::vector<std::string> names;
  for (const Field& field : row.get_ref<const Json::object_t&>()) {
    const bool is_unread = use == nullptr ? !is_empty(field.second) : std::ranges::count(use->unread, &field) > 0;
    if (is_unread && is_one_of(trimmed(field.first), {"chosen", "rejected", "chosen_response", "rejected_response",
                                                      "preferred_output", "non_preferred_output"})) {
      names.push_back(field.first);
    }
  }
  if (names.empty()) return;
  const Field* chosen = find_value(row, {"chosen", "chosen_response", "preferred_output"});
  const Field* prompt = find_value(row, {"messages", "conversations", "prompt", "instruction", "question", "input"});
  std::string advice = ignored.option_with(names);
  if (chosen != nullptr && std::ranges::count(names, chosen->first) > 0 && (use == nullptr || !use->ends_in_answer)) {
    std::erase(names, chosen->first);
    const bool is_whole_chat = prompt == nullptr || (chosen->second.is_array() && chosen->second.size() > 1);
    const std::string map = is_whole_chat ? (chosen->second.is_string() ? "text=" : "messages=") + chosen->first
                            : prompt->second.is_string()
                                ? "completion=" + chosen->first
                                : fmt::format("prompt={},completion={}", prompt->first, chosen->first);
    advice = spell("columns", shell_quoted(map)) + (names.empty() ? "" : " " + ignored.option_with(names));
  }
  throw UnreadPart(
      "this is preference data, with {:?}, and supervised training can't learn from a comparison. Give {}; or to train "
      "on one answer alone, give {}",
      chosen != nullptr ? chosen->first : names.front(), spell("objective", "dpo"), advice);
}

void check_unread_columns(const RowUse& use, const Json& row, const IgnoredColumns& ignored) {
  if (use.unread.empty() || ignored.allows_all()) return;
  refuse_preferences(row, &use, ignored);
  std::vector<std::string> names;
  for (const Field* field : use.unread) {
    if (use.layout.shape != Shape::kText && marks_answer_as_bad(*field)) {
      throw UnreadPart(
          "{:?} marks this answer as bad, so this is preference data, and supervised training would teach "
          "the bad answers too. Give {}, or keep only the good rows; or if the column means something else, give {}",
          field->first, spell("objective", "kto"), ignored.option_with({field->first}));
    }
    if (!has_no_members(field->second) && would_change(*field, use)) names.push_back(field->first);
  }
  if (names.empty()) return;
  throw UnreadPart("the row is read as {}, which would leave out {}{:?}. {}To train without, give {}",
                   use.layout.name(), names.size() == 1 ? "the column " : "the columns ", fmt::join(names, ", "),
                   way_to_use(names, use, row), ignored.option_with(names));
}

}  // namespace graft::data
