// Whether a finished run's result is worse than the weights that it started from.
#pragma once

#include "train/loop.h"

namespace graft::train {

struct Verdict {
  enum class Kind {
    kNoWorse,
    kWorseOnValidation,  // It has overfitted. Its answers may still be better, so that is for the user to judge.
    kWorseOnTraining,    // Somewhat worse on the rows that it trained on.
    kDiverged,           // Far worse on those.
    kStartIsBest,        // Early stopping found no better step, so the result is the starting weights.
  };

  Kind kind = Kind::kNoWorse;
  double start_loss = 0;  // The two losses that show it.
  double end_loss = 0;
};

// `trainer` holds the result. Unless validation has shown a gain, this costs a forward pass over one or two steps'
// rows. Every rank calls it, and gets the same answer.
Verdict judge(const Trainer& trainer, const Loop::State& state, const LoopSettings& settings, const LoopHooks& hooks);

}  // namespace graft::train
