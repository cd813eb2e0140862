#include "hub/copy.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <set>

#include "base/log.h"
#include "hub/remote.h"
#include "hub/s3.h"

namespace graft::hub {
namespace {

// As in huggingface_hub, a pattern that ends in a slash matches everything in that folder.
bool is_ignored(const CopyRequest& request, const std::string& path) {
  return std::ranges::any_of(request.ignored, [&](const std::string& pattern) {
    return fnmatch((pattern.ends_with('/') ? pattern + "*" : pattern).c_str(), path.c_str(), FNM_NOESCAPE) == 0;
  });
}

// Kubeflow's S3 initializer matches whole keys, so a pattern may also start with `prefix`.
Selection without_ignored(const CopyRequest& request, Selection selection, const std::string& prefix = {}) {
  const std::string all = a_few(selection.paths);
  std::erase_if(selection.paths, [&](const std::string& path) {
    return is_ignored(request, path) || is_ignored(request, prefix + path);
  });
  if (selection.paths.empty()) throw InputError("{}: the ignore patterns leave none of {}", request.uri, all);
  return selection;
}

Snapshot from_s3(const CopyRequest& request) {
  const auto select = [&](const Address& address, const Contents& contents) {
    const std::string folder = address.name + "/";
    return without_ignored(request, select_data_copy(address, contents), folder.substr(folder.find('/') + 1));
  };
  return fetch_s3_snapshot(request.uri, select, request.role);
}

Snapshot from_hub(const CopyRequest& request, const Address& address) {
  const ModelFiles files = is_ignored(request, "*.safetensors") ? ModelFiles::kWithoutWeights : ModelFiles::kAll;
  return fetch_snapshot(address, [&](const Contents& contents) {
    return without_ignored(request, address.kind == RepoKind::kModel ? select_model_copy(address, contents, files)
                                                                     : select_data_copy(address, contents));
  });
}

// Files left from another download would be read as a part of this one.
void warn_of_others(const Snapshot& snapshot, const fs::path& folder) {
  const std::set<std::string> ours(snapshot.selection.paths.begin(), snapshot.selection.paths.end());
  std::vector<std::string> others;
  for (auto at = fs::recursive_directory_iterator(folder, fs::directory_options::skip_permission_denied);
       at != fs::recursive_directory_iterator(); ++at) {
    std::string path = at->path().lexically_relative(folder);
    if (at->path().filename().string().starts_with('.')) {
      at.disable_recursion_pending();
    } else if (!at->is_directory() && !ours.contains(path) && path != kOriginFile) {
      others.push_back(std::move(path));
    }
  }
  std::ranges::sort(others);
  if (!others.empty()) log::warn("{}: also holds {}, which this download didn't bring", folder.string(), a_few(others));
}

}  // namespace

void check_writable(std::string_view option, const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (!error && access(folder.c_str(), W_OK) != 0) error = {errno, std::generic_category()};
  if (!error) return;
  throw InputError("{} {}: can't be written: {}. Name another folder; in a pod, set securityContext.fsGroup", option,
                   folder.string(), error.message());
}

fs::path move_cache_into(const fs::path& folder) {
  fs::path cache = fs::absolute(folder) / ".cache" / "graft";
  setenv("HF_HUB_CACHE", (cache / "hub").c_str(), 1);
  setenv("GRAFT_CACHE", cache.c_str(), 1);
  return cache;
}

Snapshot fetch_copy(const CopyRequest& request) {
  std::string_view text = request.uri;
  if (text.starts_with(kS3Scheme)) return from_s3(request);
  if (text.starts_with(kScheme)) text.remove_prefix(kScheme.size());
  if (const size_t scheme = text.find("://"); scheme != std::string_view::npos) {
    // The rest of an address may hold a password or a signature.
    throw InputError("{}:// addresses are not supported; use hf:// or s3://", text.substr(0, scheme));
  }
  if (text.ends_with('/')) text.remove_suffix(1);
  const auto parse_as = [&](RepoKind kind) {
    return request.kind.value_or(kind) == kind ? parse_address(text, kind) : std::nullopt;
  };
  const auto model = parse_as(RepoKind::kModel);
  const auto data = parse_as(RepoKind::kDataset);
  if (!model && !data) {
    throw InputError("{}: is not of the form hf://owner/name[@revision]{} or s3://bucket/key", request.uri,
                     request.kind == RepoKind::kModel ? "" : "[/path]");
  }
  if (!model || !data) return from_hub(request, model ? *model : *data);
  try {
    return from_hub(request, *model);
  } catch (const NotFound&) {
    try {
      return from_hub(request, *data);
    } catch (const BadToken&) {
      throw;
    } catch (const NotFound& error) {
      throw InputError("{}. There is no such model either", error.what());
    }
  }
}

bool place_copy(const Snapshot& snapshot, const fs::path& folder, bool may_link) {
  bool copied = false;
  for (const std::string& path : snapshot.selection.paths) {
    const fs::path source = fs::canonical(snapshot.folder / path);
    const fs::path file = folder / path;
    std::error_code error;
    if (!fs::is_symlink(file, error) && fs::equivalent(source, file, error)) continue;

    const fs::path partial = file.parent_path() / fmt::format(".{}.{}.partial", source.filename().string(), getpid());
    fs::create_directories(file.parent_path(), error);
    fs::remove(partial, error);
    if (may_link) fs::create_hard_link(source, partial, error);
    if (!may_link || error) {
      copied = true;
      if (!fs::copy_file(source, partial, error)) {
        unlink(partial.c_str());
        throw Error("{}: can't be written: {}", file.string(), error.message());
      }
      File(partial, O_RDONLY).sync();
    }
    rename_durably(partial, file);
  }
  warn_of_others(snapshot, folder);
  return copied;
}

}  // namespace graft::hub
