// The length of a fine-tuning run, and its learning rate at each step.
#pragma once

#include "train/loop.h"
#include "workflows/fine_tune/spec.h"

namespace graft::workflows {

// If the spec has neither epochs nor steps, chooses the length and returns a few words on why; otherwise returns "".
// `earlier_steps` is the length of the run that is being resumed.
std::string choose_length(FineTuneSpec& spec, const TrainingData& data, std::optional<int64_t> earlier_steps);

// Resolves the lengths of the warm-up and the decay in `spec`. Where it leaves them open, they are those in
// `inherited`, which has the settings of the run that is being resumed, or is null. `samples` says whether
// the model writes answers of its own.
train::LoopSettings resolve_schedule(FineTuneSpec& spec, int64_t steps_per_epoch, bool samples, const Json& inherited);

}  // namespace graft::workflows
