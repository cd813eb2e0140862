#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/error.h"
#include "ops/tensor.h"

namespace graft::train {

using Metrics = std::vector<std::pair<std::string, double>>;

// What is known of a step's rows, besides their tokens, when the model has just sampled their answers.
struct Rollouts {
  struct Completion {
    double advantage = 0;
    int64_t tokens = 0;  // It is 0 if the completion is masked.
  };

  std::vector<std::vector<Completion>> completions;  // For each row, by the number of the answer.
  Metrics metrics;
  // Log-probabilities by Batch::number. They are kept here because several steps may train on the same rollouts.
  std::map<int64_t, Tensor> when_sampled, of_reference;
  bool is_scored = false;  // The reference has run. On a rank that has no rows, that leaves no log-probabilities.
};

// A step's rows couldn't be made, as when a reward function fails. All ranks throw it together, and the weights are
// intact, so the loop saves a checkpoint before it stops.
class RolloutError : public Error {
 public:
  using Error::Error;
};

}  // namespace graft::train
