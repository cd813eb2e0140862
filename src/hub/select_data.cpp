#include <algorithm>
#include <ranges>

#include "hub/data_card.h"
#include "hub/data_files.h"
#include "hub/selection.h"

namespace graft::hub {
namespace {

template <class Keep>
std::vector<std::string> filtered(const std::vector<std::string>& paths, Keep keep) {
  std::vector<std::string> kept;
  std::ranges::copy_if(paths, std::back_inserter(kept), keep);
  return kept;
}

Selection split_files(const Address& address, const std::vector<std::string>& paths, Split split) {
  auto taken = paths_for(split, paths, address.uri());
  const std::string_view named = address.scheme == kScheme ? address.path : components(address.name).back();
  if (taken.empty() && (split == Split::kValidation || is_held_out(label_of(named)))) taken = paths;
  if (taken.empty()) {
    throw InputError("{}: has only test or validation files ({}). If you mean them, name them, as in {}/{}",
                     address.uri(), a_few(paths), address.uri(), paths.front());
  }
  taken = in_best_format(taken);
  if (taken.size() == paths.size()) return {taken, taken.size() > 1 ? "using " + a_few(taken) : ""};
  const auto left = filtered(paths, [&](const std::string& path) { return !std::ranges::binary_search(taken, path); });
  return {taken, fmt::format("using only the {} files ({}) and leaving out {}. Name a file or a glob for others",
                             split == Split::kTrain ? "training" : "held-out", a_few(taken), a_few(left))};
}

Selection matched_files(const std::vector<std::string>& paths) {
  const std::vector<Label> labels = plain_labels(paths);
  std::vector<std::string> held_out;
  for (size_t at = 0; at < paths.size(); ++at) {
    if (is_held_out(labels[at])) held_out.push_back(paths[at]);
  }
  if (held_out.empty() || held_out.size() == paths.size()) return {paths};
  return {paths, fmt::format("the glob also takes test or validation files: {}", a_few(held_out))};
}

void check_listed(const Address& address, const Contents& contents) {
  if (!contents.listed) throw InputError("{}: has no list of its files, so some may be missing", address.uri());
}

}  // namespace

Selection select_data_files(const Address& address, const Contents& contents, Split split) {
  const std::string& wanted = address.path;
  if (std::ranges::binary_search(contents.paths, wanted)) {
    if (has_data_extension(wanted)) return {{wanted}};
    throw InputError("{}: {} is not a data file ({})", address.uri(), wanted, kDataFormats);
  }
  check_listed(address, contents);

  if (wanted.empty() && std::ranges::binary_search(contents.paths, kDataCard)) {
    const auto listed = card_files(contents.read(kDataCard), contents.paths, split, address.uri());
    if (!listed.empty()) return {listed, fmt::format("using what its {} lists: {}", kDataCard, a_few(listed))};
  }
  const auto inside =
      filtered(contents.paths, [&](const auto& path) { return wanted.empty() || path.starts_with(wanted + "/"); });
  if (const auto data = data_among(inside); !data.empty()) {
    refuse_unreadable_data(inside, split, address.uri());
    return split_files(address, data, split);
  }

  const auto matched =
      data_among(filtered(contents.paths, [&](const auto& path) { return path_matches(wanted, path); }));
  if (!matched.empty()) return matched_files(matched);

  const auto data = data_among(contents.paths);
  throw InputError("{}: has no data files ({}){}. It holds {}", address.uri(), kDataFormats,
                   wanted.empty() ? "" : " at " + wanted, a_few(data.empty() ? contents.paths : data));
}

Selection select_data_copy(const Address& address, const Contents& contents) {
  const std::string& wanted = address.path;
  check_listed(address, contents);
  auto paths = filtered(contents.paths, [&](const std::string& path) {
    return wanted.empty() || path == wanted || path.starts_with(wanted + "/");
  });
  if (paths.empty()) paths = filtered(contents.paths, [&](const auto& path) { return path_matches(wanted, path); });
  if (!paths.empty()) return {paths};
  throw InputError("{}: has nothing at {}. It holds {}", address.uri(), wanted, a_few(contents.paths));
}

}  // namespace graft::hub
