#pragma once

#include "workflows/host.h"
#include "workflows/run/plan.h"

namespace graft::workflows {

struct MemoryRequest {
  train::Workload workload;  // Needs only what the data decides; the rest is taken from the plan.
  std::optional<int64_t> micro_batch_tokens;
  std::optional<int64_t> budget_bytes;  // By default, this rank's share of the machine's memory, or its GPU's.
};

// The last step of planning. Chooses a micro-batch size and the blocks to recompute that fit on every rank, and
// records them in the plan. Throws an InputError if nothing fits. Every rank must call it.
void plan_memory(Plan& plan, const Host& host, const MemoryRequest& request);

}  // namespace graft::workflows
