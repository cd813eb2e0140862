// Sample replies before and after a run, for its report.
#pragma once

#include "report/history.h"
#include "workflows/inputs/compute.h"

namespace graft::workflows {

// Answers up to `count` of the run's validation rows, or of its training rows if it has none. Returns nothing for a run
// that is unfinished or has no text. Throws an InputError if its rows or its base are no longer there.
report::Samples sample_replies(const fs::path& run, int64_t count, Compute compute);

}  // namespace graft::workflows
