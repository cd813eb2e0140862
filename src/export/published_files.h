// An export is made to be handed on, so it takes only known files along, and none of them names a home folder.
#pragma once

#include "base/files.h"

namespace graft::exporting {

// Copies those files of a fixed list that an adapter's folder has: its card, licence, settings and metrics.
void copy_documents(const fs::path& from, const fs::path& to);

// Writes `~` for a home folder in the paths that the card and the settings in an export's folder name.
void hide_home_folders(const fs::path& folder);

}  // namespace graft::exporting
