#include "train/objectives/objective.h"

namespace graft::train {

StepSums::StepSums(const Objective& objective, StepLoss loss, const ops::Backend& backend)
    : loss_(std::move(loss)),
      sums_(at::zeros({1 + std::ssize(objective.metric_names())}, backend.activations().dtype(at::kDouble))) {}

model::BatchLoss StepSums::batch_loss() const {
  if (!loss_.terms) return {};
  return [terms_of = loss_.terms, sums = sums_](const model::Batch& batch, const Tensor& log_probabilities) {
    const BatchTerms terms = terms_of(batch, log_probabilities);
    if (terms.metrics.defined()) sums.slice(0, 1).add_(data_of(terms.metrics));
    return terms.loss;
  };
}

void StepSums::add(const model::Batch& batch, const Tensor& log_probabilities) const {
  const model::BatchLoss loss = batch_loss();
  add_loss(loss ? loss(batch, log_probabilities) : log_probabilities.sum().neg());
}

}  // namespace graft::train
