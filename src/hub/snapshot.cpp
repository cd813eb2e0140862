#include "hub/snapshot.h"

#include <ranges>

#include "base/log.h"
#include "base/progress.h"
#include "hub/cache.h"
#include "hub/remote.h"
#include "hub/settings.h"

namespace graft::hub {
namespace {

// `ensure` returns once a file is in the snapshot, or throws.
Snapshot assemble(const RepoCache& cache, const std::string& commit, const Listing& listing, const Select& select,
                  const std::function<void(const std::vector<std::string>&)>& ensure) {
  const fs::path folder = cache.snapshot(commit);
  const auto paths = std::views::keys(listing);
  const auto read = [&](const std::string& path) {
    ensure({path});
    return read_file(folder / path);
  };
  Selection selection = select({.paths = {paths.begin(), paths.end()}, .read = read});
  ensure(selection.paths);
  return {folder, commit, std::move(selection)};
}

// What the cache can provide without a request to the hub.
struct Cached {
  std::optional<Snapshot> whole;
  bool listed = false;
  std::string shortfall = "The cache doesn't have it";
};

Cached look_in_cache(const RepoCache& cache, const Address& address, const Select& select) {
  const auto commit = cache.commit_of(address.revision);
  if (!commit) return {};
  try {
    if (const auto listing = cache.listing(*commit)) {
      const auto require = [&](const std::vector<std::string>& paths) {
        for (const std::string& path : paths) {
          if (!cache.has_file(*commit, path, listing->at(path))) throw InputError("{} is missing", path);
        }
      };
      return {.whole = assemble(cache, *commit, *listing, select, require), .listed = true};
    }
    const fs::path folder = cache.snapshot(*commit);
    const Contents contents{.paths = cache.paths_in_snapshot(*commit),
                            .listed = false,
                            .read = [&](const std::string& path) { return read_file(folder / path); }};
    if (contents.paths.empty()) return {};
    return {.whole = Snapshot{folder, *commit, select(contents)}};
  } catch (const InputError& error) {
    return {.shortfall = fmt::format("The cached copy won't do ({})", error.what())};
  }
}

Snapshot download(const RepoCache& cache, Remote& remote, const Address& address, const std::string& commit,
                  const Select& select) {
  auto listing = cache.listing(commit);
  if (!listing) {
    listing = remote.listing(commit);
    // The listing is stored before any file, so that an interrupted download can be recognised as incomplete.
    cache.remember_listing(commit, *listing);
  }
  Snapshot snapshot = assemble(cache, commit, *listing, select, [&](const std::vector<std::string>& paths) {
    int64_t bytes = 0;
    for (const std::string& path : paths) {
      const Entry& entry = listing->at(path);
      if (!cache.has_file(commit, path, entry) && !cache.has_blob(entry)) bytes += entry.size;
    }
    if (bytes > 0) log::info("{}: downloading {}", address.uri(), format_bytes(bytes));
    for (const std::string& path : paths) {
      const Entry& entry = listing->at(path);
      if (cache.has_file(commit, path, entry)) continue;
      cache.add(commit, path, entry, [&](const fs::path& blob) { remote.download(commit, path, entry, blob); });
    }
  });
  // The branch is updated last, so that it names its old, complete snapshot until the new one is complete.
  cache.remember_commit(address.revision, commit);
  return snapshot;
}

}  // namespace

Snapshot fetch_snapshot(const Address& address, const Select& select) {
  const Settings settings = Settings::from_environment();
  const RepoCache cache(settings.cache, address);
  const Cached cached = look_in_cache(cache, address, select);
  const bool pinned = is_sha1(address.revision);
  if (cached.whole && (settings.offline || (pinned && cached.listed))) return *cached.whole;
  if (settings.offline) {
    throw Unreachable("{}: HF_HUB_OFFLINE is set. {}. Unset it to download into {}", address.uri(), cached.shortfall,
                      settings.cache.string());
  }

  const auto fall_back = [&](const Error& error) {
    log::warn("{}. Using the cached commit {} for now", error.what(), cached.whole->commit.substr(0, 8));
    return *cached.whole;
  };
  try {
    Remote remote(settings, address, cached.whole.has_value());
    const std::string commit = pinned ? address.revision : remote.commit();
    if (cached.listed && cached.whole->commit == commit) return *cached.whole;
    return download(cache, remote, address, commit, select);
  } catch (const Unreachable& error) {
    if (!cached.whole) throw Unreachable("{}. {}", error.what(), cached.shortfall);
    return fall_back(error);
  } catch (const Denied& error) {
    if (!cached.whole) throw;
    return fall_back(error);
  }
}

}  // namespace graft::hub
