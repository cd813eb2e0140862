#include "options/suggestion.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace graft {
namespace {

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      diagonal = std::exchange(row[j], std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)}));
    }
  }
  return row.back();
}

}  // namespace

std::string suggestion(std::string_view word, const std::vector<std::string>& names, std::string_view prefix) {
  const auto distance = [&](const std::string& name) {
    return word.size() > 2 && name.find(word) != std::string::npos ? 1 : edit_distance(word, name);
  };
  const std::string nearest = std::ranges::min(names, {}, distance);
  return distance(nearest) <= std::max<size_t>(2, word.size() / 2)
             ? fmt::format("; did you mean {}{}?", prefix, nearest)
             : "";
}

}  // namespace graft
