#include "train/optim/optimizer.h"

namespace graft::train {

AdamW::AdamW(const FlatParameters& parameters, const ops::Backend& backend, const parallel::Group& data, bool sharded)
    : parameters_(parameters), backend_(backend), data_(data) {
  const int64_t count = parameters.weights().numel() / (sharded ? data.size() : 1);
  if (sharded) first_ = count * data.rank();
  const auto options = parameters.weights().options();
  own_ = {parameters.weights().narrow(0, first_, count), parameters.gradients().narrow(0, first_, count),
          at::zeros({count}, options), at::zeros({count}, options)};
}

void AdamW::step(kernels::AdamWStep step, const Tensor& gradient_scale) {
  const auto update = [&](int64_t begin, int64_t end) {
    backend_.adamw(step, {own_.weights.slice(0, begin, end), own_.gradients.slice(0, begin, end),
                          own_.mean.slice(0, begin, end), own_.variance.slice(0, begin, end), gradient_scale});
  };
  const int64_t count = own_.weights.numel();
  const int64_t decaying = std::clamp<int64_t>(parameters_.decaying_values() - first_, 0, count);
  update(0, decaying);
  step.weight_decay = 0;
  update(decaying, count);
  if (count == parameters_.weights().numel()) return;
  parameters_.gradients().zero_();
  data_.all_gather(parameters_.weights());
}

}  // namespace graft::train
