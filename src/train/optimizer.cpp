#include "train/optimizer.h"

#include <algorithm>
#include <cmath>

namespace graft::train {

AdamW::AdamW(std::vector<model::Parameter> parameters, const ops::Backend& backend)
    : backend_(backend), parameters_(std::move(parameters)) {
  std::ranges::stable_partition(parameters_, &model::Parameter::decays);
  int64_t values = 0;
  for (const model::Parameter& parameter : parameters_) {
    values += parameter.tensor->numel();
    if (parameter.decays) decaying_values_ = values;
  }
  const auto options = parameters_.at(0).tensor->options().dtype(at::kFloat);
  // The weights move first, so that their old copies are gone before the other buffers exist.
  state_.weights = at::empty({values}, options);
  const formats::NamedTensors weights = by_name(state_.weights);
  for (const model::Parameter& parameter : parameters_) {
    *parameter.tensor = data_of(weights.at(parameter.name).copy_(data_of(*parameter.tensor))).requires_grad_();
  }
  for (Tensor* buffer : {&state_.gradients, &state_.mean, &state_.variance}) *buffer = at::zeros({values}, options);
  const formats::NamedTensors gradients = by_name(state_.gradients);
  for (const model::Parameter& parameter : parameters_) parameter.tensor->mutable_grad() = gradients.at(parameter.name);
}

double AdamW::gradient_norm() const { return std::sqrt(backend_.sum_of_squares(state_.gradients).item<double>()); }

bool AdamW::weights_are_finite() const { return std::isfinite(backend_.sum_of_squares(state_.weights).item<double>()); }

void AdamW::step(kernels::AdamWStep step) {
  const auto range = [&](int64_t begin, int64_t end) {
    return ops::AdamWState{state_.weights.slice(0, begin, end), state_.gradients.slice(0, begin, end),
                           state_.mean.slice(0, begin, end), state_.variance.slice(0, begin, end)};
  };
  backend_.adamw(step, range(0, decaying_values_));
  step.weight_decay = 0;
  backend_.adamw(step, range(decaying_values_, state_.weights.numel()));
}

formats::NamedTensors AdamW::by_name(const Tensor& flat, const std::string& prefix) const {
  formats::NamedTensors views;
  int64_t offset = 0;
  for (const model::Parameter& parameter : parameters_) {
    views[prefix + parameter.name] = flat.narrow(0, offset, parameter.tensor->numel()).view(parameter.tensor->sizes());
    offset += parameter.tensor->numel();
  }
  return views;
}

}  // namespace graft::train
