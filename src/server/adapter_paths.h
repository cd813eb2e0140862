// Confines the adapter folders that clients name to the folder that the server was given.
#pragma once

#include "base/files.h"

namespace graft::server {

// Resolves `path`, which is absolute or relative to `root`, following every link. Throws an ApiError unless the folder,
// and everything that loading it may read, is inside `root`. `root` must be canonical.
fs::path confined_folder(const fs::path& root, const std::string& path);

}  // namespace graft::server
