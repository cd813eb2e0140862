#include "hub/splits.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <span>

namespace graft::hub {

Label label_of(std::string_view path) {
  static const std::map<std::string, Label> kWords = {
      {"train", Label::kTrain},      {"training", Label::kTrain},        {"validation", Label::kValidation},
      {"valid", Label::kValidation}, {"val", Label::kValidation},        {"dev", Label::kValidation},
      {"eval", Label::kValidation},  {"evaluation", Label::kValidation}, {"test", Label::kTest},
      {"testing", Label::kTest}};
  Label label = Label::kNone;
  Label of_name = Label::kNone;
  std::string word;
  for (const unsigned char letter : std::string(path) + "/") {
    if (std::isalpha(letter) != 0) {
      word += static_cast<char>(std::tolower(letter));
      continue;
    }
    if (const auto found = kWords.find(word); found != kWords.end()) label = of_name = std::max(of_name, found->second);
    word.clear();
    if (letter == '/') of_name = Label::kNone;
  }
  return label;
}

std::vector<std::string> paths_for(Split split, const std::vector<std::string>& paths) {
  const bool train = split == Split::kTrain;
  std::vector<std::string> chosen;
  for (const Label label : {train ? Label::kTrain : Label::kValidation, train ? Label::kNone : Label::kTest}) {
    std::ranges::copy_if(paths, std::back_inserter(chosen),
                         [&](const std::string& path) { return label_of(path) == label; });
    if (!chosen.empty()) break;
  }
  return chosen;
}

std::string a_few(const std::vector<std::string>& names) {
  constexpr size_t kShown = 4;
  if (names.empty()) return "nothing";
  const std::string more = names.size() > kShown ? fmt::format(" and {} more", names.size() - kShown) : "";
  return fmt::format("{}{}", fmt::join(std::span(names).first(std::min(kShown, names.size())), ", "), more);
}

}  // namespace graft::hub
