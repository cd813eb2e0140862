#include "data/shapes/columns.h"

#include <array>
#include <optional>
#include <ranges>

#include "base/spelling.h"
#include "data/shapes/unread_columns.h"

namespace graft::data {
namespace {

using Part = std::string Layout::*;
constexpr std::array kParts = {&Layout::main,  &Layout::answer,  &Layout::input,     &Layout::system,
                               &Layout::tools, &Layout::history, &Layout::reasoning, &Layout::labels};

// A template's output is added to the row as a column. It is named after the option, so that messages make sense.
std::string rendered_prompt_column() { return spell("prompt-template"); }
std::string rendered_completion_column() { return spell("completion-template"); }

// Returns the layouts that are recognised without options, in order of preference.
std::vector<Layout> known_layouts() {
  const auto dialogue = [](Shape shape, const char* main, const char* answer = "") {
    Layout layout{shape, main, answer, "", "system", "tools"};
    if (shape != Shape::kPair) return layout;
    if (layout.main != "input") layout.input = "input";
    layout.history = "history";
    layout.reasoning = "reasoning";
    layout.continues_prompt = layout.answer == "completion";
    return layout;
  };
  std::vector<Layout> layouts = {{.shape = Shape::kTokens, .main = "input_ids", .labels = "labels"},
                                 dialogue(Shape::kChat, "messages"),
                                 dialogue(Shape::kChat, "conversations"),
                                 dialogue(Shape::kPair, "instruction", "output"),
                                 dialogue(Shape::kPair, "instruction", "response"),
                                 dialogue(Shape::kPair, "prompt", "completion"),
                                 dialogue(Shape::kPair, "question", "answer")};
  for (const char* prompt : {"instruction", "question", "prompt", "query", "problem", "input"}) {
    for (const char* answer : {"output", "response", "completion", "solution", "answer"}) {
      const Layout pair = dialogue(Shape::kPair, prompt, answer);
      if (std::ranges::find(layouts, pair.name(), &Layout::name) == layouts.end()) layouts.push_back(pair);
    }
  }
  layouts.insert(layouts.end(), {dialogue(Shape::kChat, "conversation"),
                                 dialogue(Shape::kChat, "contents"),
                                 {.shape = Shape::kText, .main = "text"}});
  return layouts;
}

// One `key=column` of the option.
struct Choice {
  std::string key;
  std::string column;
  Part part = nullptr;
  std::optional<Shape> shape;  // Empty for a key that several shapes have.

  bool fits(const Layout& layout) const { return shape ? layout.shape == *shape : !(layout.*part).empty(); }
};

Choice parse_choice(std::string_view entry) {
  const size_t equals = entry.find('=');
  if (equals == std::string_view::npos || trimmed(entry.substr(equals + 1)).empty()) {
    throw InputError("{}: {:?} is not KEY=COLUMN; write, for example, prompt=question,completion=answer",
                     spell("columns"), entry);
  }
  const std::string key(trimmed(entry.substr(0, equals)));
  const std::string column(trimmed(entry.substr(equals + 1)));
  if (is_one_of(key, {"system", "tools"}))
    return {key, column, same_name(key, "tools") ? &Layout::tools : &Layout::system};
  for (const Layout& layout : known_layouts()) {
    for (const Part part : kParts) {
      if (!key.empty() && same_name(layout.*part, key)) return {key, column, part, layout.shape};
    }
  }
  throw InputError(
      "{}: unknown key {:?}; write KEY=COLUMN, where KEY is prompt, input, completion, system, messages, tools, "
      "history, reasoning, text, input_ids, labels, chosen, rejected or label",
      spell("columns"), key);
}

std::vector<Choice> parse_choices(std::string_view option, std::vector<Choice> choices) {
  for (const auto piece : std::views::split(option, ',')) {
    const std::string_view entry = trimmed({piece.begin(), piece.end()});
    if (entry.empty()) continue;
    Choice choice = parse_choice(entry);
    for (const Choice& earlier : choices) {
      if (earlier.part == choice.part && is_rendered_column(earlier.column)) {
        throw InputError("{} and {} both say what is trained; give one of them", spell("columns", choice.key + "="),
                         earlier.column);
      }
      if (earlier.part == choice.part && earlier.shape == choice.shape) {
        throw InputError("{}: {:?} and {:?} mean the same; give one of them", spell("columns"), earlier.key,
                         choice.key);
      }
      if (earlier.column == choice.column)
        throw InputError("{}: column {:?} is given twice", spell("columns"), choice.column);
    }
    choices.push_back(std::move(choice));
  }
  return choices;
}

// Returns the layout with the chosen columns in it, or nothing if they contradict it.
std::optional<Layout> with_choices(Layout layout, const std::vector<Choice>& choices) {
  const auto chosen = [&](Part part) {
    const auto found = std::ranges::find(choices, part, &Choice::part);
    return found == choices.end() ? nullptr : &*found;
  };
  if (!std::ranges::all_of(choices, [&](const Choice& choice) { return choice.fits(layout); })) return std::nullopt;
  const Choice* main = chosen(&Layout::main);
  const bool input_is_prompt = main == nullptr && layout.main == "input";
  // input=a,output=b is a whole pair, which only an instruction can add to.
  const bool is_whole_pair = main == nullptr && chosen(&Layout::input) && chosen(&Layout::answer);
  if (is_whole_pair && !is_one_of(layout.main, {"instruction", "input"})) return std::nullopt;
  if (main != nullptr && !same_name(main->key, "instruction")) {
    layout.input.clear();
    layout.takes_context = false;
  }
  // The key `completion` means that the answer continues the prompt, with no line break between them.
  if (const Choice* answer = chosen(&Layout::answer)) layout.continues_prompt = same_name(answer->key, "completion");
  for (const Choice& choice : choices) {
    for (const Part part : kParts) {
      if (same_name(layout.*part, choice.column)) (layout.*part).clear();  // A column has one meaning.
    }
  }
  for (const Choice& choice : choices) {
    layout.*(input_is_prompt && choice.part == &Layout::input ? &Layout::main : choice.part) = choice.column;
  }
  if (layout.main.empty() || (layout.shape == Shape::kPair && layout.answer.empty())) return std::nullopt;
  return layout;
}

bool has_value(const Json& row, const std::string& name) { return find_value(row, {name}) != nullptr; }

}  // namespace

Columns::Columns(const ColumnOptions& options) : ignored_(options.ignored) {
  std::vector<Choice> template_choices;
  if (!options.prompt_template.empty()) {
    const std::string column = rendered_prompt_column();
    templates_.emplace_back(column, text::RowTemplate(options.prompt_template, column));
    template_choices.push_back({"prompt", column, &Layout::main, Shape::kPair});
  }
  if (!options.completion_template.empty()) {
    const std::string column = rendered_completion_column();
    templates_.emplace_back(column, text::RowTemplate(options.completion_template, column));
    template_choices.push_back({"completion", column, &Layout::answer, Shape::kPair});
  }
  const std::vector<Choice> choices = parse_choices(take_preference_columns(options.map), template_choices);
  for (const Choice& choice : choices | std::views::drop(template_choices.size()))
    named_.push_back({choice.column, spell("columns")});
  for (const auto& [option, row_template] : templates_) {
    for (const std::string& column : row_template.required_columns()) named_.push_back({column, option});
  }
  for (const auto& [column, option] : named_) {
    if (ignored_.names(column))
      throw InputError("{} names the column {:?}, but so does {}", option, column, spell("ignore-columns"));
  }
  for (const Layout& known : known_layouts()) {
    if (auto layout = with_choices(known, choices)) layouts_.push_back(std::move(*layout));
  }
  if (layouts_.empty()) {
    throw InputError(
        "{}: {:?} doesn't describe one shape; give prompt and completion, or messages, or text, or input_ids",
        spell("columns"), options.map);
  }
}

// Returns the entries of the option that are left.
std::string Columns::take_preference_columns(std::string_view map) {
  const std::pair<std::string_view, PreferencePart> keys[] = {
      {"chosen", PreferencePart::kChosen}, {"rejected", PreferencePart::kRejected}, {"label", PreferencePart::kLabel}};
  std::string rest;
  for (const auto piece : std::views::split(map, ',')) {
    const std::string_view entry(piece.begin(), piece.end());
    const size_t equals = entry.find('=');
    const std::string column(equals == std::string_view::npos ? "" : trimmed(entry.substr(equals + 1)));
    const auto* key = std::ranges::find_if(
        keys, [&](const auto& each) { return same_name(each.first, trimmed(entry.substr(0, equals))); });
    if (key == std::end(keys) || column.empty()) {
      rest.append(entry).append(",");
      continue;
    }
    if (!preference_columns_.emplace(key->second, column).second)
      throw InputError("{}: {:?} is given twice", spell("columns"), key->first);
    named_.push_back({column, spell("columns")});
  }
  return rest;
}

const Field* Columns::find(const Json& row, PreferencePart part) const {
  if (const auto named = preference_columns_.find(part); named != preference_columns_.end())
    return find_value(row, {named->second});
  if (part == PreferencePart::kLabel) return find_value(row, {"label", "kto_tag"});
  if (part == PreferencePart::kChosen)
    return find_value(row, {"chosen", "chosen_response", "preferred_output", "chosen_ids"});
  return find_value(row, {"rejected", "rejected_response", "non_preferred_output", "rejected_ids"});
}

bool Columns::has_completion_template() const {
  return !templates_.empty() && templates_.back().first == rendered_completion_column();
}

bool Columns::is_known(std::string_view name) const {
  name = trimmed(name);
  const auto uses = [&](const Layout& layout) {
    return std::ranges::any_of(kParts, [&](Part part) { return same_name(layout.*part, name); });
  };
  const auto is_named = [&](const Named& named) { return same_name(named.column, name); };
  return !name.empty() &&
         (std::ranges::any_of(layouts_, uses) || std::ranges::any_of(named_, is_named) || is_read_by_template(name) ||
          is_one_of(name, {"context", "system_prompt", "chosen", "rejected"}));
}

bool Columns::is_read_by_template(std::string_view name) const {
  return std::ranges::any_of(templates_, [&](const auto& entry) { return entry.second.reads(name); });
}

void Columns::prepare(Json& row, Wanted wanted) const {
  for (Field& field : row.get_ref<Json::object_t&>()) {
    if (ignored_.names(field.first)) field.second = nullptr;
  }
  std::vector<std::string> rendered;
  for (const auto& [option, row_template] : templates_) {
    if (wanted == Wanted::kPrompt && option == rendered_completion_column()) continue;  // It is the last.
    for (const Field& field : row.get_ref<const Json::object_t&>()) {
      if (field.second.is_binary() && row_template.reads(field.first)) text_of(field);  // Throws, with the cause.
    }
    const std::vector<std::string>& columns = row_template.required_columns();
    const auto is_there = [&](const std::string& column) { return has_value(row, column); };
    try {
      // If all of its columns are empty, the template would give only its own fixed text.
      if (!columns.empty() && std::ranges::none_of(columns, is_there)) throw InputError("{} would be empty", option);
      rendered.push_back(row_template.render(row));
    } catch (const InputError& error) {
      const auto missing = std::ranges::find_if_not(columns, is_there);
      if (missing == columns.end()) throw;
      if (find_field(row, *missing) != nullptr)
        throw InputError("{:?} is null or empty ({}); correct or remove the row", *missing, error.what());
      throw InputError("no column {:?}, which {} names; the row has {}", *missing, option, list_columns(row));
    }
  }
  for (size_t index = 0; index < rendered.size(); ++index)
    append_member(row, templates_[index].first, std::move(rendered[index]));
}

// A layout whose answer has a column is preferred, since training would have chosen that one.
const Layout* Columns::recognise_prompt(const Json& row) const {
  const Layout* found = nullptr;
  for (const Layout& layout : layouts_) {
    if (!has_value(row, layout.main)) continue;
    if (layout.shape == Shape::kPair ? find_field(row, layout.answer) != nullptr : found == nullptr) return &layout;
    if (found == nullptr) found = &layout;
  }
  return found;
}

bool Columns::yields_to(const Columns& usual, const Json& row, Wanted wanted) const {
  const auto recognises = [&](const Columns& columns) {
    try {
      Json prepared = row;
      columns.prepare(prepared, wanted);
      columns.recognise(prepared, wanted);
      return true;
    } catch (const InputError&) {
      return false;
    }
  };
  return !recognises(*this) && recognises(usual);
}

const Layout& Columns::recognise(const Json& row, Wanted wanted) const {
  if (wanted == Wanted::kPrompt) {
    if (const Layout* layout = recognise_prompt(row)) return *layout;
    throw InputError("no prompt in a row with {}; fill it in, or name its column with {}, or make it with {}",
                     list_columns(row), spell("columns", "prompt=COLUMN"), spell("prompt-template"));
  }
  const Field* null_half = nullptr;  // The null half of a pair whose other half has a value.
  for (const Layout& layout : layouts_) {
    if (layout.shape != Shape::kPair) {
      if (null_half == nullptr && has_value(row, layout.main)) return layout;
      continue;
    }
    const bool has_prompt = has_value(row, layout.main);
    const bool has_answer = has_value(row, layout.answer);
    if (has_prompt && has_answer) return layout;
    if (null_half == nullptr && has_prompt != has_answer) {
      null_half = find_field(row, has_prompt ? layout.answer : layout.main);
    }
  }

  for (const auto& [name, option] : named_) {
    if (option != spell("columns") || find_field(row, name) != nullptr) continue;
    throw InputError("no column {:?}, which {} names; the row has {}", name, spell("columns"), list_columns(row));
  }
  refuse_preferences(row, nullptr, ignored_);
  for (const Layout& layout : layouts_) {
    const Field* main = find_field(row, layout.main);
    if (null_half == nullptr && main != nullptr && main->second.is_null()) null_half = main;
  }
  if (null_half != nullptr) throw InputError("{:?} is null or empty; correct or remove the row", null_half->first);
  std::string missing;
  for (const Layout& layout : layouts_) {
    if (layout.shape != Shape::kPair || !missing.empty()) continue;
    if (has_value(row, layout.main)) missing = fmt::format(" ({:?} needs {:?})", layout.main, layout.answer);
    if (has_value(row, layout.answer)) missing = fmt::format(" ({:?} needs {:?})", layout.answer, layout.main);
  }
  throw InputError(
      "no known shape in a row with {}{}; name the columns with {} (or messages=COLUMN, or text=COLUMN), or combine "
      "them with {} and {}",
      list_columns(row), missing, spell("columns", "prompt=COLUMN,completion=COLUMN"), spell("prompt-template"),
      spell("completion-template"));
}

bool is_rendered_column(std::string_view name) {
  return name == rendered_prompt_column() || name == rendered_completion_column();
}

std::string list_columns(const Json& row) {
  constexpr size_t kShown = 20;
  std::string list;
  for (const Field& field : row.get_ref<const Json::object_t&>() | std::views::take(kShown)) {
    if (is_rendered_column(field.first)) continue;
    list += fmt::format("{}{:?}", list.empty() ? "" : ", ", field.first);
  }
  if (row.size() > kShown) list += fmt::format(" and {} more", row.size() - kShown);
  return list.empty() ? "no columns" : list;
}

}  // namespace graft::data
