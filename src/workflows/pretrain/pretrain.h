#pragma once

#include "workflows/host.h"
#include "workflows/pretrain/spec.h"
#include "workflows/run/plan.h"

namespace graft::workflows {

// Throws an InputError for anything that would keep the run from working. Every rank must call it.
Plan plan_pretraining(PretrainSpec spec, const Host& host);

}  // namespace graft::workflows
