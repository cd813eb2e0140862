#include "model/layers/norm.h"

namespace graft::model {

bool NormLayer::is_changed_by(const Adapter& adapter) const {
  return adapter.replacement(name, ".weight") != nullptr || adapter.replacement(name, ".bias") != nullptr;
}

ops::Norm NormLayer::under(const Adapter& adapter) const {
  const Tensor& weight = adapter.value_of(name, ".weight", norm.gain);
  return {norm.kind, counts_from_one ? weight + 1 : weight, adapter.value_of(name, ".bias", norm.bias), norm.epsilon};
}

std::optional<ops::Norm> NormLayer::common_to(const Pass& pass) const {
  const auto changes = [this](const Pass::Run& run) { return is_changed_by(*run.adapter); };
  if (pass.runs.size() > 1 && std::ranges::any_of(pass.runs, changes)) return std::nullopt;
  return under(*pass.runs[0].adapter);
}

ops::Activation NormLayer::operator()(const Pass& pass, const Tensor& x) const {
  return pass.by_adapter(
      [this](const Adapter& adapter) { return is_changed_by(adapter); },
      [&](const Adapter& adapter, ops::Range rows) { return pass.backend.norm(rows_of(x, rows), under(adapter)); });
}

ops::Activation NormLayer::by_head(const Pass& pass, const Tensor& x) const {
  const int64_t width = x.size(1);
  const auto normalize = [&](const Adapter& adapter, ops::Range rows) {
    const ops::Activation heads = pass.backend.norm(rows_of(x, rows).view({-1, norm.gain.numel()}), under(adapter));
    return ops::Activation(heads.value.view({-1, width}),
                           [recipe = heads.keep(), width] { return recipe().view({-1, width}); });
  };
  return pass.by_adapter([this](const Adapter& adapter) { return is_changed_by(adapter); }, normalize);
}

}  // namespace graft::model
