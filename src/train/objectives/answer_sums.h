// Adds up the log-probabilities of each answer of preference rows.
#pragma once

#include "train/objectives/objective.h"

namespace graft::train {

// The answers that one micro-batch holds. Each result is doubles [its rows, data::kPreferenceAnswers], on the device.
class BatchAnswers {
 public:
  BatchAnswers(const model::Batch& batch, const ops::Backend& backend);

  // `values` has one for each output. The sums are differentiable.
  Tensor sums(const Tensor& values) const;
  const Tensor& lengths() const { return lengths_; }
  const Tensor& rows() const { return rows_; }  // int64: each row's index in the step.

 private:
  Tensor rows_, lengths_;
  Tensor places_;  // Each output's place in a flattened result.
};

// Scores this rank's rows without gradients. Returns doubles [the step's rows, data::kPreferenceAnswers], which are
// zero for the other ranks' rows.
Tensor answer_log_probabilities(const Step& step, const model::Schedule& schedule, const model::Adapter& adapter);

}  // namespace graft::train
