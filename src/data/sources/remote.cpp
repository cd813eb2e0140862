#include "data/sources/remote.h"

#include <algorithm>
#include <ranges>

#include "base/log.h"
#include "data/sources/data_card.h"
#include "data/sources/data_files.h"
#include "hub/s3.h"
#include "hub/snapshot.h"

namespace graft::data {
namespace {

template <class Keep>
std::vector<std::string> filtered(const std::vector<std::string>& paths, Keep keep) {
  std::vector<std::string> kept;
  std::ranges::copy_if(paths, std::back_inserter(kept), keep);
  return kept;
}

hub::Selection split_files(const hub::Address& address, const std::vector<std::string>& paths, Split split) {
  auto taken = paths_for(split, paths, address.uri());
  const std::string_view named = address.scheme == hub::kScheme ? address.path : hub::components(address.name).back();
  if (taken.empty() && (split == Split::kValidation || is_held_out(label_of(named)))) taken = paths;
  if (taken.empty()) {
    throw InputError("{}: has only test or validation files ({}). If you mean them, name them, as in {}/{}",
                     address.uri(), hub::a_few(paths), address.uri(), paths.front());
  }
  taken = in_best_format(taken);
  if (taken.size() == paths.size()) return {taken, taken.size() > 1 ? "using " + hub::a_few(taken) : ""};
  const auto left = filtered(paths, [&](const std::string& path) { return !std::ranges::binary_search(taken, path); });
  return {taken, fmt::format("using only the {} files ({}) and leaving out {}. Name a file or a glob for others",
                             split == Split::kTrain ? "training" : "held-out", hub::a_few(taken), hub::a_few(left))};
}

hub::Selection matched_files(const std::vector<std::string>& paths) {
  const std::vector<Label> labels = plain_labels(paths);
  std::vector<std::string> held_out;
  for (size_t at = 0; at < paths.size(); ++at) {
    if (is_held_out(labels[at])) held_out.push_back(paths[at]);
  }
  if (held_out.empty() || held_out.size() == paths.size()) return {paths};
  return {paths, fmt::format("the glob also takes test or validation files: {}", hub::a_few(held_out))};
}

hub::Snapshot fetch_s3_data(const std::string& uri, Split split) {
  return hub::fetch_s3_snapshot(uri, [&](const hub::Address& address, const hub::Contents& contents) {
    // As with a local file, the content of one that is named decides its format.
    const bool is_named = std::ranges::binary_search(contents.paths, address.path);
    return is_named ? hub::Selection{{address.path}} : select_data_files(address, contents, split);
  });
}

hub::Snapshot fetch_hub_data(const std::string& uri, Split split) {
  const auto address = uri.starts_with(hub::kScheme)
                           ? hub::parse_address(uri.substr(hub::kScheme.size()), hub::RepoKind::kDataset)
                           : std::nullopt;
  if (!address) throw InputError("{}: is not of the form hf://owner/name[@revision][/path]", uri);
  return hub::fetch_snapshot(
      *address, [&](const hub::Contents& contents) { return select_data_files(*address, contents, split); });
}

}  // namespace

hub::Selection select_data_files(const hub::Address& address, const hub::Contents& contents, Split split) {
  const std::string& wanted = address.path;
  if (std::ranges::binary_search(contents.paths, wanted)) {
    if (has_data_extension(wanted)) return {{wanted}};
    throw InputError("{}: {} is not a data file ({})", address.uri(), wanted, kDataFormats);
  }
  hub::check_listed(address, contents);

  if (wanted.empty() && std::ranges::binary_search(contents.paths, kDataCard)) {
    const auto listed = card_files(contents.read(kDataCard), contents.paths, split, address.uri());
    if (!listed.empty()) return {listed, fmt::format("using what its {} lists: {}", kDataCard, hub::a_few(listed))};
  }
  const auto inside =
      filtered(contents.paths, [&](const auto& path) { return wanted.empty() || path.starts_with(wanted + "/"); });
  if (const auto data = data_among(inside); !data.empty()) {
    refuse_unreadable_data(inside, split, address.uri());
    return split_files(address, data, split);
  }

  const auto matched =
      data_among(filtered(contents.paths, [&](const auto& path) { return hub::path_matches(wanted, path); }));
  if (!matched.empty()) return matched_files(matched);

  const auto data = data_among(contents.paths);
  throw InputError("{}: has no data files ({}){}. It holds {}", address.uri(), kDataFormats,
                   wanted.empty() ? "" : " at " + wanted, hub::a_few(data.empty() ? contents.paths : data));
}

std::vector<fs::path> fetch_data(const std::string& uri, Split split) {
  const hub::Snapshot snapshot =
      uri.starts_with(hub::kS3Scheme) ? fetch_s3_data(uri, split) : fetch_hub_data(uri, split);
  if (!snapshot.selection.note.empty()) log::info("{}: {}", uri, snapshot.selection.note);

  std::vector<fs::path> files;
  files.reserve(snapshot.selection.paths.size());
  for (const std::string& path : snapshot.selection.paths) files.push_back(snapshot.folder / path);
  return files;
}

}  // namespace graft::data
