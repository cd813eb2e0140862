#pragma once

#include "workflows/run/observer.h"
#include "workflows/run/plan.h"

namespace graft::workflows {

// Keeps the run's folder: locks it, checks the disk's room, writes the metrics, and saves the plan's files beside the
// weights. Only rank 0 has one. The plan must outlive it.
Observer folder_observer(const Plan& plan);

}  // namespace graft::workflows
