// An objective is what a run minimises, as a function of the model's predictions of its rows' trained tokens.
//
// A step's loss is the sum of its micro-batches' terms, on all ranks, divided once by the step's divisor. So neither
// the micro-batches nor the ranks change anything but rounding. tests/train/toy_objective_test.cpp has a complete
// objective.
#pragma once

#include "train/step.h"

namespace graft::train {

// One micro-batch's part of a step's sums.
struct BatchTerms {
  Tensor loss;      // A scalar. If it comes from log-probabilities, it is differentiable.
  Tensor metrics;   // One value for each of Objective::metric_names. It may be undefined if there are none.
  Tensor gradient;  // If the loss comes from logits, this is its gradient with respect to them.
};

// At most one of the functions is set, and with neither the loss is the summed cross-entropy. See model::BatchLoss.
struct StepLoss {
  using TermsOfLogits = std::function<BatchTerms(int64_t first, const Tensor& logits)>;

  double divisor = 1;  // The loss and the metrics are divided by it.
  // Takes the log-probabilities of a micro-batch's labels, f32 [outputs]. Batch::output_rows says whose they are.
  std::function<BatchTerms(const model::Batch& batch, const Tensor& log_probabilities)> terms;
  std::function<TermsOfLogits(const model::Batch& batch)> terms_of_logits;
  double gradient_factor = 1;  // The optimiser is given this times the loss's gradient.
};

// A model that an objective consults and never changes: the starting policy, or a teacher. It is sharded as the trained
// model is, and may share its decoder.
struct FrozenModel {
  const model::Decoder* decoder = nullptr;
  model::Adapter adapter;

  model::Schedule beside(const model::Schedule& policy) const { return {*decoder, policy.backend, policy.group}; }
};

class Objective {
 public:
  virtual ~Objective() = default;

  // The loss joins the sequences of this many consecutive rows, such as the two answers of one pair, so they stay in
  // one micro-batch. 0 means that it is a sum over sequences, which lets even one row be divided.
  virtual int64_t rows_together() const { return 0; }
  virtual void adjust(model::Packing& /*packing*/) const {}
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
  double gradient_factor() const { return loss_.gradient_factor; }
  // The loss to give a schedule. It adds the metrics here whenever it is called.
  model::BatchLoss batch_loss() const;
  void add_loss(const Tensor& loss) const { sums_[0].add_(loss); }
  // Doubles: this rank's loss, and then its metrics, before the division.
  const Tensor& sums() const { return sums_; }

 private:
  StepLoss loss_;
  Tensor sums_;
};

}  // namespace graft::train
