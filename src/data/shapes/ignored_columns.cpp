#include "data/shapes/ignored_columns.h"

#include <fmt/ranges.h>

#include <ranges>

#include "base/spelling.h"

namespace graft::data {

IgnoredColumns::IgnoredColumns(std::string_view option) {
  for (const auto piece : std::views::split(option, ',')) {
    const std::string_view name = trimmed({piece.begin(), piece.end()});
    if (name == "all") {
      all_ = true;
    } else if (!name.empty()) {
      names_.emplace_back(name);
    }
  }
}

std::string IgnoredColumns::option_with(const std::vector<std::string>& more) const {
  std::vector<std::string> names = names_;
  if (all_) names.emplace_back("all");
  for (const std::string& name : more) names.push_back(name.find(',') == std::string::npos ? name : "all");
  return spell("ignore-columns", shell_quoted(fmt::to_string(fmt::join(names, ","))));
}

std::string shell_quoted(std::string_view word) {
  const auto is_plain = [](char letter) {
    return std::isalnum(static_cast<unsigned char>(letter)) != 0 ||
           std::string_view("_-,.=/").find(letter) != std::string_view::npos;
  };
  if (std::ranges::all_of(word, is_plain)) return std::string(word);
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? std::string(R"('\'')") : std::string(1, letter);
  return quoted + "'";
}

}  // namespace graft::data
