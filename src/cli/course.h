#pragma once

#include <functional>

#include "data/dataset.h"

namespace graft::cli {

// The rows of a fine-tuning run, and which of them each step takes.
struct Course {
  data::Dataset training, validation;
  int64_t steps_per_epoch = 0;
  std::function<std::vector<int64_t>(int64_t step)> rows_of;  // Steps count from 1.
  std::string settings;  // Whatever decides the result and is no option. A resumed run must have the same.
};

// Moves a seeded choice of the rows out of `training`. Rows with the same prompt stay together, or validation would
// measure what was learned by heart. Both parts keep their order.
data::Dataset hold_out(data::Dataset& training, double share, uint64_t key);

// What a run must know of all its rows. They are on disk, so one pass finds it.
struct Survey {
  std::string fingerprint;       // Of the tokens and labels, so data may move or be saved another way, but not change.
  std::vector<int64_t> ids;      // Each that is used, in the order of first use.
  std::vector<bool> is_trained;  // For each id of the vocabulary: whether it is ever a label.
  int64_t shared_prefix = 0;     // As model::common_prefix has it.
};

Survey survey(const data::Dataset& dataset, int64_t vocabulary);

}  // namespace graft::cli
