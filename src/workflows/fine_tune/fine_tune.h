#pragma once

#include "workflows/fine_tune/spec.h"
#include "workflows/host.h"
#include "workflows/run/plan.h"

namespace graft::workflows {

// Throws an InputError for anything that would keep the run from working. Every rank must call it.
Plan plan_fine_tuning(FineTuneSpec spec, const Host& host);

}  // namespace graft::workflows
