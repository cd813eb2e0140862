#include "hub/selection.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>

namespace graft::hub {

void check_listed(const Address& address, const Contents& contents) {
  if (!contents.listed) throw InputError("{}: has no list of its files, so some may be missing", address.uri());
}

bool path_matches(std::string_view pattern, std::string_view path) {
  const std::vector<std::string_view> parts = components(path);
  std::set<size_t> reached = {0};  // The numbers of path components that the pattern so far can match.
  for (const std::string_view word : components(pattern)) {
    std::set<size_t> next;
    for (const size_t at : reached) {
      if (at == parts.size()) continue;
      for (size_t end = at; word == "**" && end <= parts.size(); ++end) next.insert(end);
      if (fnmatch(std::string(word).c_str(), std::string(parts[at]).c_str(), 0) == 0) next.insert(at + 1);
    }
    reached = std::move(next);
  }
  return !reached.empty();
}

Selection select_data_copy(const Address& address, const Contents& contents) {
  const std::string& wanted = address.path;
  check_listed(address, contents);
  std::vector<std::string> paths;
  const auto take = [&](const auto& is_wanted) {
    std::ranges::copy_if(contents.paths, std::back_inserter(paths), is_wanted);
  };
  take([&](const std::string& path) { return wanted.empty() || path == wanted || path.starts_with(wanted + "/"); });
  if (paths.empty()) take([&](const std::string& path) { return path_matches(wanted, path); });
  if (!paths.empty()) return {paths};
  throw InputError("{}: has nothing at {}. It holds {}", address.uri(), wanted, a_few(contents.paths));
}

}  // namespace graft::hub
