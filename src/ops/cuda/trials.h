// Small random cases of each operation, which compare a backend with the reference implementations. A few run at first
// use, and many in the tests.
#pragma once

#include "ops/cuda/backend.h"

namespace graft::ops::cuda {

// This limit is so small that a trial's logits are computed in several pieces.
inline constexpr Scratch kTrialScratch{.bytes = 8192};

// The number of seeds tried at first use. Together they run both the vectorised and the scalar form of each kernel.
inline constexpr uint64_t kQuickTrials = 4;

const char* name_of(Operation operation);

// Compares the operation's values and gradients with those of the reference, run in f32 on the same device and from the
// same rounded inputs. Even seeds have sizes that are multiples of 8, and odd seeds have ragged sizes. Seeds from
// kQuickTrials on have larger sizes.
Check run_trial(const Backend& backend, Operation operation, uint64_t seed);

}  // namespace graft::ops::cuda
