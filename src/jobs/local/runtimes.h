#pragma once

#include "jobs/runtime.h"

namespace graft::jobs {

// Returns the runtimes of the *.yaml files in `folder`, and then the built-in ones: deploy/runtimes and
// frameworks.yaml.
std::vector<Runtime> local_runtimes(const fs::path& folder);

}  // namespace graft::jobs
