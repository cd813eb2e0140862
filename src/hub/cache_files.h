// The part that the hub's cache and the S3 cache share: content is written once, as a blob, under a lock, and snapshots
// link to it.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "base/files.h"

namespace graft::hub {

struct CacheFile {
  fs::path file;  // The file's path in a snapshot.
  fs::path blob;
  fs::path lock;
  int64_t size = 0;
  std::string label;          // The file's name in messages.
  std::string_view variable;  // The environment variable that sets this cache's folder.
};

bool has_size(const fs::path& path, int64_t size);

// Links the file to its blob. If the blob is missing, `write_blob` is called to create it.
void add_to_cache(const CacheFile& wanted, const std::function<void(const fs::path&)>& write_blob);

}  // namespace graft::hub
