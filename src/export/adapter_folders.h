// The files around an adapter's weights, as Graft and other trainers leave them.
#pragma once

#include <vector>

#include "base/files.h"

namespace graft::exporting {

// The folders directly inside a run's that fms-hf-tuning would take for checkpoints, by their step.
std::vector<fs::path> checkpoint_folders(const fs::path& run);

// Those that the folder's generation_config.json names, or else its config.json. Sorted.
std::vector<int32_t> stop_tokens(const fs::path& folder);

// Whether a server that reads the base's tokenizer, template and stop tokens would differ from one that reads these.
bool has_own_text(const fs::path& folder, const fs::path& base);

}  // namespace graft::exporting
