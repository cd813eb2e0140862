// Downloads a whole model or data set for other programs to read: first into the cache, and then into a folder as plain
// files.
#pragma once

#include <optional>

#include "hub/snapshot.h"

namespace graft::hub {

// The file in which `tune download` records a copy's name on the hub.
inline constexpr const char* kOriginFile = "original_repo_id.json";

struct CopyRequest {
  std::string uri;                   // hf://..., owner/name or s3://...
  std::optional<RepoKind> kind;      // If this is unset, the hub is asked for a model of that name, then a data set.
  std::vector<std::string> ignored;  // fnmatch patterns, in which * also matches a slash.
  std::string role;                  // The ARN of an IAM role to assume for S3.
};

// Creates the folder, and throws an InputError that names `option` if it can't be written.
void check_writable(std::string_view option, const fs::path& folder);

// Moves this process's cache into the folder, and returns its path. There it takes no extra space, because the folder's
// files can be hard links to it.
fs::path move_cache_into(const fs::path& folder);

Snapshot fetch_copy(const CopyRequest& request);

// Puts the snapshot's files in the folder, each atomically. Hard links cost no space, but an edit to one changes the
// cache too, so they are made only with `may_link`. Returns whether any file had to be copied.
bool place_copy(const Snapshot& snapshot, const fs::path& folder, bool may_link);

}  // namespace graft::hub
