// Executes a plan. It is part of the core, so it also runs on a machine that has only LibTorch.
#pragma once

#include "workflows/host.h"
#include "workflows/run/observer.h"
#include "workflows/run/plan.h"

namespace graft::workflows {

// Puts the model on its device, trains it, saves checkpoints and the result to the spec's output folder if it has one,
// and judges the result. Every rank must call it. Afterwards the plan's decoder is this rank's trained shard.
Outcome execute(Plan& plan, const Host& host, std::vector<Observer> observers);

// Calls `write`. If that fails, as on a full disk, the error also says how to go on from the last checkpoint.
void write_or_say_how_to_resume(const std::function<void()>& write);

}  // namespace graft::workflows
