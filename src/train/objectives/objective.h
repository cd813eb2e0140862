// An objective is what a run minimises, as a function of the log-probabilities of its rows' trained tokens.
//
// A step's loss is the sum of its micro-batches' terms, on all ranks, divided once by the step's divisor. So neither
// the micro-batches nor the ranks change anything but rounding. tests/train/toy_objective_test.cpp has a complete
// objective.
#pragma once

#include "train/step.h"

namespace graft::train {

// One micro-batch's part of a step's sums.
struct BatchTerms {
  Tensor loss;     // A differentiable scalar.
  Tensor metrics;  // One value for each of Objective::metric_names. It may be undefined if there are none.
};

struct StepLoss {
  double divisor = 1;  // The loss and the metrics are divided by it.
  // Takes the log-probabilities of a micro-batch's labels, f32 [outputs]; Batch::output_rows says whose they are. If it
  // is empty, the loss is the summed cross-entropy: see model::BatchLoss.
  std::function<BatchTerms(const model::Batch& batch, const Tensor& log_probabilities)> terms;
};

class Objective {
 public:
  virtual ~Objective() = default;

  // The loss joins this many consecutive rows, such as the two of a preference pair, so they stay in one micro-batch. 0
  // means that it is a sum over tokens, which lets even one row be divided.
  virtual int64_t rows_together() const { return 0; }
  virtual std::vector<std::string> metric_names() const { return {}; }
  // Every rank calls this before a step, or before some rows are validated. It may score the rows first, with
  // Step::score, as for a reference model.
  virtual StepLoss begin_step(const Step& step, const model::Schedule& schedule) const = 0;
};

// Adds up a step's loss and metrics on the device.
class StepSums {
 public:
  StepSums(const Objective& objective, StepLoss loss, const ops::Backend& backend);

  double divisor() const { return loss_.divisor; }
  // The loss to give a schedule. It adds the metrics here whenever it is called.
  model::BatchLoss batch_loss() const;
  void add_loss(const Tensor& loss) const { sums_[0].add_(loss); }
  // Adds the terms of a micro-batch that needs no gradient.
  void add(const model::Batch& batch, const Tensor& log_probabilities) const;
  // Doubles: this rank's loss, and then its metrics, before the division.
  const Tensor& sums() const { return sums_; }

 private:
  StepLoss loss_;
  Tensor sums_;
};

}  // namespace graft::train
