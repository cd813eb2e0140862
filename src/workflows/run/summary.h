// What a run tells the user before it starts and when it ends.
#pragma once

#include "train/verdict.h"
#include "workflows/run/plan.h"

namespace graft::workflows {

struct RunResult {
  train::Loop::State state;
  std::vector<int64_t> parameters_on_ranks;  // The trained parameters on each tensor-parallel rank.
  std::optional<double> test_loss;
  train::Verdict verdict;
  int64_t peak_memory_bytes = 0;  // The highest peak of any rank.
};

// The plan's own description, followed by its ranks, its memory and its kernels.
Report describe_plan(const Plan& plan, parallel::Groups groups);

// Throws an Error if the run diverged or learned nothing. If it only ended worse than it began, the text says so first.
Report summarize_run(const Plan& plan, parallel::Groups groups, const RunResult& result);

}  // namespace graft::workflows
