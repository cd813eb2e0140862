// Reads some of a finished run's settings back from its run.yaml.
#pragma once

#include "options/option.h"

namespace graft::workflows {

bool holds_run_settings(const fs::path& folder);

// Sets each of `options` that the folder's run.yaml has a value for, and passes over the file's other keys. Does
// nothing if there is no such file.
void read_run_settings(const fs::path& folder, const Options& options);

}  // namespace graft::workflows
