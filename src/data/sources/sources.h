// Turns the user's data sources (files, folders, globs and addresses) into a list of local files.
#pragma once

#include <string>
#include <vector>

#include "base/files.h"
#include "data/sources/splits.h"

namespace graft::data {

// Sources keep their order; the files of one source are sorted by name.
std::vector<fs::path> find_files(const std::vector<std::string>& sources, Split split);

// Returns every file under a folder that isn't hidden, sorted.
std::vector<fs::path> files_under(const fs::path& folder);

}  // namespace graft::data
