// An objective's value on some rows, with dropout off and no gradients.
#pragma once

#include "train/objectives/supervised.h"

namespace graft::train {

struct Evaluation {
  double loss = 0;
  int64_t trained_tokens = 0;
  int signal = 0;  // If it isn't 0, this signal cut the evaluation short, and there is no loss.
  Metrics metrics;
};

// Returns the signal that asks the run to stop, or 0.
using SignalCheck = std::function<int()>;

// The ranks of `data` divide the examples. All of them call `agreed_signal` equally often, once before each
// micro-batch, and it must give them the same answer.
Evaluation evaluate(const model::Schedule& schedule, const Examples& examples, const model::Packing& packing,
                    const Objective& objective = Supervised(), const parallel::Group& data = {},
                    const SignalCheck& agreed_signal = {});

}  // namespace graft::train
