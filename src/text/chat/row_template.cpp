#include "text/chat/row_template.h"

#include <algorithm>

#include "text/chat/conversation.h"
#include "text/chat/jinja/unicode.h"

namespace graft::text {
namespace {

constexpr std::string_view kWholeRow = "row";

// Column names match regardless of letter case and surrounding blanks, as they do everywhere else.
bool names_column(std::string_view name, std::string_view column) {
  column = jinja::without_trailing_space(column.substr(jinja::skip_space(column)));
  const auto fold = [](char letter) { return letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter; };
  return std::ranges::equal(name, column, {}, fold, fold);
}

}  // namespace

RowTemplate::RowTemplate(std::string_view source, std::string place)
    : template_(std::make_shared<jinja::Template>(source, std::move(place))) {
  const jinja::Names names = template_->names();
  for (const std::string& name : names.read) {
    variables_.push_back(name);
    if (name != kWholeRow && !names.assigned.contains(name)) required_.push_back(name);
  }
  if (!names.read.contains(kWholeRow)) return;
  items_of_row_.assign(names.constants.begin(), names.constants.end());
  const auto spells = [&](std::string_view text) { return source.find(text) != std::string_view::npos; };
  const bool picks_columns = spells("row[") || spells("row.");
  const bool iterates_columns = spells("row.items(") || spells("row.values(");
  reads_whole_row_ = !picks_columns || iterates_columns;
}

bool RowTemplate::reads(std::string_view column) const {
  const auto names_it = [&](const std::string& name) { return names_column(name, column); };
  return reads_whole_row_ || std::ranges::any_of(variables_, names_it) || std::ranges::any_of(items_of_row_, names_it);
}

std::string RowTemplate::render(const Json& row) const {
  jinja::Entries whole;
  // A column that is itself named "row" is added later, and so overrides this.
  std::vector<jinja::Variable> variables = {{kWholeRow, {}}};
  for (const auto& [column, json] : row.get_ref<const Json::object_t&>()) {
    if (json.is_null() || !reads(column)) continue;
    const jinja::Value value = to_template_value(json, 0);
    whole.emplace_back(jinja::Value::string(column), value);
    for (const std::string& name : variables_) {
      if (name == column || (names_column(name, column) && !row.contains(name))) variables.push_back({name, value});
    }
    for (const std::string& name : items_of_row_) {
      if (!row.contains(name) && names_column(name, column)) whole.emplace_back(jinja::Value::string(name), value);
    }
  }
  variables.front().value = jinja::Value(std::move(whole));
  return template_->render(std::move(variables)).text.release();
}

}  // namespace graft::text
