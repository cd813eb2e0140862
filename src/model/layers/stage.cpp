#include "model/layers/stage.h"

namespace graft::model {

ops::Activation Stage::enter(const Pass& pass, const Tensor& x, const ops::Residual& residual) const {
  if (!norm) return x;
  const std::optional<ops::Norm> common = norm->common_to(pass);
  return common ? pass.backend.residual_norm(x, *common, residual) : (*norm)(pass, x);
}

ops::Stream Stage::finish(const Pass& pass, const Tensor& x, const Tensor& sum, const NormLayer* next_norm) const {
  ops::Activation branch = mixer->finish(pass, sum);
  if (output_norm) branch = (*output_norm)(pass, branch.value);
  Tensor change = pass.backend.dropout(branch, pass.dropout(name + ".hidden", pass.config.dropout.hidden)).value;
  if (pass.config.residual_scale != 1) change = change * pass.config.residual_scale;
  if (scale) return {pass.backend.add(x, change) * scale->value.item<float>()};
  const std::optional<ops::Norm> next = next_norm != nullptr ? next_norm->common_to(pass) : std::nullopt;
  return next ? pass.backend.add_norm(x, change, *next) : ops::Stream{pass.backend.add(x, change)};
}

}  // namespace graft::model
