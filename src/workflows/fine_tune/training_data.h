// The data set of a fine-tuning run, and its sampler.
#pragma once

#include <functional>

#include "data/dataset.h"

namespace graft::workflows {

struct TrainingData {
  data::Dataset training, validation;
  int64_t steps_per_epoch = 0;
  // The sampler: returns the indices in `training` of a step's rows. Steps count from 1.
  std::function<std::vector<int64_t>(int64_t step)> rows_of;
};

// Moves a seeded choice of the rows out of `training`, and returns them. Rows with the same prompt stay together, or
// validation would measure what was memorised. Both parts keep their order.
data::Dataset hold_out(data::Dataset& training, double share, uint64_t key);

// What planning must know about all the rows of a data set. They are on disk, so one pass finds it all.
struct DataSurvey {
  std::string fingerprint;       // Hashes tokens and labels, so it survives a move or a change of file format.
  std::vector<int64_t> ids;      // Each token id that occurs, in the order of first occurrence.
  std::vector<bool> is_trained;  // For each id of the vocabulary, whether it is ever a label.
  int64_t shared_prefix = 0;     // The length of the prefix that all rows share, as model::common_prefix counts it.
  int64_t longest_unshared = 0;  // The most tokens of a row whose sequences each repeat what they have in common.
  int64_t rejected_rows = 0;     // The rows whose only answer is a bad one.
  int64_t prompts = 0;           // The rows that have no answer, and their tokens.
  int64_t prompt_tokens = 0, longest_prompt = 0;
};

DataSurvey survey(const data::Dataset& dataset, int64_t vocabulary);

}  // namespace graft::workflows
