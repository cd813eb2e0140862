#include "train/objectives/load_balancing.h"

namespace graft::train {

Tensor balance_load(const Step& step, const model::Schedule& schedule, const parallel::Group& data,
                    double gradient_scale, model::Routing& routing) {
  const model::MixtureConfig& mixture = schedule.decoder.config.mixture;
  const Tensor sums = at::zeros({2, mixture.experts}, schedule.backend.activations().dtype(at::kDouble));
  routing = {sums[0], sums[1]};
  for (size_t chunk = 0; chunk < step.chunks(); ++chunk) {
    for (model::Batch& batch : step.batches(chunk)) {
      batch.routing = &routing;
      schedule.route(batch);
    }
  }
  data.all_reduce(sums);
  const Tensor rows = (routing.choices.sum() / mixture.chosen).clamp_min(1);
  const Tensor slope = routing.choices * mixture.experts * mixture.balancing_weight / rows.square();
  // Every tensor-parallel rank adds this to the router's gradient, which is then all-reduced over them.
  routing.gradient = (slope * gradient_scale / schedule.group.size()).to(at::kFloat);
  return slope.dot(routing.probabilities);
}

}  // namespace graft::train
