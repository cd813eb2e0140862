#include "frontends/torchtune/dataset/turns.h"

#include <fmt/ranges.h>

#include <ranges>

#include "data/shapes/content_parts.h"
#include "data/shapes/fields.h"
#include "frontends/torchtune/dataset/unread_parts.h"

namespace graft::torchtune {
namespace {

using Kind = DatasetSettings::Kind;

constexpr const char* kSystemColumns[] = {"system", "system_prompt"};

// Names are matched exactly, as torchtune matches them.
const data::Field& field(const Json& object, std::string_view name, std::string_view advice = "") {
  if (!object.is_object()) throw InputError("has {} where an object belongs", data::describe(object));
  std::vector<std::string> names;
  for (const data::Field& each : object.get_ref<const Json::object_t&>()) {
    if (each.first == name) return each;
    names.push_back(each.first);
  }
  throw InputError("has no {:?}, only {}{}", name, fmt::join(names, ", "), advice);
}

std::string column(const Json& row, const DatasetSettings& dataset, const std::string& standard) {
  return data::text_of(field(row, dataset.columns.at(standard), "; name the columns in the data set's column_map"));
}

// The wording is Stanford Alpaca's, and is part of the data.
std::string alpaca_prompt(const Json& row, const DatasetSettings& dataset) {
  const bool has_input = !row.value(dataset.columns.at("input"), Json()).is_null();
  const std::string input = has_input ? column(row, dataset, "input") : "";
  return fmt::format(
      "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
      "\n\n### Instruction:\n{}\n\n{}### Response:\n",
      input.empty() ? "" : ", paired with an input that provides further context", column(row, dataset, "instruction"),
      input.empty() ? "" : fmt::format("### Input:\n{}\n\n", input));
}

// Without a column_map, the instruction and system columns are read as well as the builder's own, though torchtune
// ignores them.
bool also_reads(const DatasetSettings& dataset, std::string_view name) {
  if (dataset.has_column_map || dataset.ignored.names(name)) return false;
  return name == "instruction" ? dataset.kind == Kind::kInstruct : dataset.kind != Kind::kAlpaca;
}

// Returns the text of such a column, or "" if the row lacks it or it isn't read.
std::string extra_column(const Json& row, const DatasetSettings& dataset, const std::string& name) {
  const bool has_it = also_reads(dataset, name) && row.contains(name) && !data::is_empty(row[name]);
  return has_it ? data::text_of(field(row, name)) : "";
}

// The instruction and the input are joined as `graft train` joins them.
std::string instruct_prompt(const Json& row, const DatasetSettings& dataset) {
  const std::string instruction = extra_column(row, dataset, "instruction");
  if (instruction.empty()) return column(row, dataset, "input");
  const bool has_input = row.contains("input") && !data::is_empty(row["input"]);
  return has_input ? instruction + "\n\n" + column(row, dataset, "input") : instruction;
}

Turn sharegpt_turn(const Json& message) {
  const std::string from = data::text_of(field(message, "from"));
  return {from == "human" ? "user" : from == "gpt" ? "assistant" : from, {data::text_of(field(message, "value"))}};
}

Turn openai_turn(const Json& message) {
  Turn turn{data::text_of(field(message, "role"))};
  const data::Field& content = field(message, "content");
  if (!content.second.is_array()) return {turn.role, {data::text_of(content)}};
  for (const Json& part : content.second) {
    if (const std::string type = data::text_of(field(part, "type")); type != "text")
      throw InputError("has a part of type {}, but only text is supported", type);
    turn.parts.push_back(data::text_of(field(part, "text")));
  }
  return turn;
}

std::vector<Turn> turns_in(const Json& row, const DatasetSettings& dataset) {
  if (!dataset.is_chat()) {
    const std::string prompt =
        dataset.kind == Kind::kAlpaca ? alpaca_prompt(row, dataset) : instruct_prompt(row, dataset);
    return {{"user", {prompt}, dataset.train_on_input}, {"assistant", {column(row, dataset, "output")}, true}};
  }
  const auto& [name, messages] = field(row, dataset.columns.at("messages"), "; correct conversation_column");
  if (!messages.is_array()) throw InputError("{:?} is {}, but must be a list of turns", name, data::describe(messages));
  std::vector<Turn> turns;
  for (const Json& message : messages) {
    if (message.is_object()) check_unread_keys(message, dataset);
    Turn& turn = turns.emplace_back(dataset.kind == Kind::kOpenAi ? openai_turn(message) : sharegpt_turn(message));
    // A turn may be marked as not to be learned, as by "weight": 0.
    turn.trained = (dataset.train_on_input || turn.role == "assistant") &&
                   data::read_training_mark(message, dataset.ignored).value_or(true);
  }
  return turns;
}

void add_system_columns(const Json& row, const DatasetSettings& dataset, std::vector<Turn>& turns) {
  for (const char* name : kSystemColumns) {
    const std::string text = extra_column(row, dataset, name);
    if (text.empty()) continue;
    if (turns.empty() || turns[0].role != "system") {
      turns.insert(turns.begin(), {"system", {text}, dataset.train_on_input});
    } else if (turns[0].parts != std::vector{text}) {
      throw InputError("{:?} differs from the row's other system prompt; keep one, or set {}.ignore_columns=[{}]", name,
                       dataset.source.key, name);
    }
  }
}

void check_order(const std::vector<Turn>& turns) {
  if (turns.size() < 2) throw InputError("a conversation needs two turns or more, but this has {}", turns.size());
  for (size_t i = 0; i < turns.size(); ++i) {
    const std::string_view due = i > 0 && turns[i - 1].role == "user" ? "assistant" : "user";
    if (turns[i].role != due && (i > 0 || turns[i].role != "system")) {
      throw InputError("turn {} is of {:?}, but the {} is due; `graft train` takes any order that the model does",
                       i + 1, turns[i].role, due);
    }
  }
}

}  // namespace

std::vector<std::string> columns_to_read(const DatasetSettings& dataset) {
  const auto named = std::views::values(dataset.columns);
  std::vector<std::string> names(named.begin(), named.end());
  if (!dataset.rejected_column.empty()) names.push_back(dataset.rejected_column);
  if (also_reads(dataset, "instruction")) names.emplace_back("instruction");
  for (const char* name : kSystemColumns) {
    if (also_reads(dataset, name)) names.emplace_back(name);
  }
  return names;
}

std::vector<Turn> read_turns(const Json& row, const DatasetSettings& dataset) {
  // An image column is refused even with a column_map, since torchtune would show the image to the model.
  if (dataset.has_column_map && dataset.kind == Kind::kInstruct && row.contains("image") &&
      !dataset.ignored.names("image") && !dataset.ignored.allows_all())
    throw InputError("has an image column, but only text is supported; remove it");
  std::vector<Turn> turns = turns_in(row, dataset);
  if (dataset.system_prompt) {
    std::erase_if(turns, [](const Turn& turn) { return turn.role == "system"; });
    turns.insert(turns.begin(), {"system", {*dataset.system_prompt}});
  } else {
    add_system_columns(row, dataset, turns);
  }
  check_order(turns);
  check_unread_columns(row, columns_to_read(dataset), turns, dataset);
  return turns;
}

}  // namespace graft::torchtune
