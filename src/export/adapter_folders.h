// The files around an adapter's weights, as Graft and other trainers leave them.
#pragma once

#include <vector>

#include "base/files.h"

namespace graft::exporting {

// Returns the subfolders of a run that fms-hf-tuning would take for checkpoints, in the order of their steps.
std::vector<fs::path> checkpoint_folders(const fs::path& run);

// Returns the sorted stop tokens that the folder's generation_config.json names, or else its config.json.
std::vector<int32_t> stop_tokens(const fs::path& folder);

// Whether the folder's tokenizer, chat template or stop tokens differ from the base's.
bool has_own_text(const fs::path& folder, const fs::path& base);

}  // namespace graft::exporting
