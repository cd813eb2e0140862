// The training workflow, which `graft train`, `graft pretrain` and `tune run` all end in.
#pragma once

#include "workflows/host.h"
#include "workflows/run/observer.h"
#include "workflows/run/plan.h"

namespace graft::workflows {

// Executes the plan in its run folder, and reports its progress to Kubeflow if it is a job's. `observers` are the front
// end's own, and are called after those two. A dry run only describes the plan. Every rank must call it.
Outcome run(Plan& plan, const Host& host, std::vector<Observer> observers = {});

}  // namespace graft::workflows
