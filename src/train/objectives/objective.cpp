#include "train/objectives/objective.h"

#include "train/objectives/objectives.h"
#include "train/objectives/supervised.h"

namespace graft::train {

StepSums::StepSums(const Objective& objective, StepLoss loss, const ops::Backend& backend)
    : loss_(std::move(loss)),
      sums_(at::zeros({1 + std::ssize(objective.metric_names())}, backend.activations().dtype(at::kDouble))) {}

model::BatchLoss StepSums::batch_loss() const {
  const auto count = [metrics = sums_.slice(0, 1)](BatchTerms terms) {
    if (terms.metrics.defined()) metrics.add_(data_of(terms.metrics));
    return terms;
  };
  model::BatchLoss loss;
  if (loss_.terms) {
    loss.of_labels = [count, terms_of = loss_.terms](const model::Batch& batch, const Tensor& log_probabilities) {
      return count(terms_of(batch, log_probabilities)).loss;
    };
  } else if (loss_.terms_of_logits) {
    loss.of_logits = [count, start = loss_.terms_of_logits](const model::Batch& batch) {
      return [count, terms_of = start(batch)](int64_t first, const Tensor& logits) {
        const BatchTerms terms = count(terms_of(first, logits));
        return model::BatchLoss::OfRows{terms.loss, terms.gradient};
      };
    };
  }
  return loss;
}

std::shared_ptr<const Objective> make_objective(const SupervisedSettings& /*settings*/, const FrozenModel& /*frozen*/) {
  return std::make_shared<Supervised>();
}

}  // namespace graft::train
