// Users publish exports, so only known files are copied into one, and none of them may name a home folder.
#pragma once

#include "base/files.h"

namespace graft::exporting {

// Copies an adapter's model card, licence, settings and metrics, where its folder has them.
void copy_documents(const fs::path& from, const fs::path& to);

// Copies the settings with which a multimodal model prepares its images and videos, if it has any.
void copy_processor_files(const fs::path& from, const fs::path& to);

// Writes `~` for a home folder in the paths that the card and the settings in an export's folder name.
void hide_home_folders(const fs::path& folder);

}  // namespace graft::exporting
