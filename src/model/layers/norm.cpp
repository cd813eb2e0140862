#include "model/layers/norm.h"

#include "ops/collectives.h"

namespace graft::model {
namespace {

ops::Activation norm_in_pieces(const ops::Backend& backend, const Tensor& x, const ops::Norm& norm) {
  const int64_t width = x.size(1);
  const ops::Activation pieces = backend.norm(x.view({-1, norm.gain.numel()}), norm);
  return {pieces.value.view({-1, width}), [recipe = pieces.keep(), width] { return recipe().view({-1, width}); }};
}

}  // namespace

ops::Norm norm_without_gain(const Pass& pass, int64_t size) {
  return {.gain = at::ones({size}, pass.backend.activations().dtype(at::kFloat)), .epsilon = pass.config.norm.epsilon};
}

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
  return pass.by_adapter([this](const Adapter& adapter) { return is_changed_by(adapter); },
                         [&](const Adapter& adapter, ops::Range rows) {
                           return norm_in_pieces(pass.backend, rows_of(x, rows), under(adapter));
                         });
}

ops::Activation NormLayer::with_gain(const Pass& pass, const ops::Activation& unit) const {
  return pass.by_adapter([this](const Adapter& adapter) { return is_changed_by(adapter); },
                         [&](const Adapter& adapter, ops::Range rows) {
                           return pass.backend.recomputed_scale_shift(rows_of(unit, rows), under(adapter).gain, {});
                         });
}

ops::Activation NormLayer::by_group(const Pass& pass, const Tensor& x, int64_t size) const {
  if (size == x.size(1)) return (*this)(pass, x);
  return with_gain(pass, norm_in_pieces(pass.backend, x, norm_without_gain(pass, size)));
}

ops::Activation NormLayer::across_shards(const Pass& pass, const Tensor& x) const {
  if (!partition.is_sharded()) return (*this)(pass, x.contiguous());
  const Tensor wide = x.to(at::kFloat);
  const Tensor squares =
      ops::copy_to_shards(pass.group, ops::reduce_from_shards(pass.group, wide.square().sum(1, true)));
  return with_gain(pass, (wide * (squares / partition.sections[0] + norm.epsilon).rsqrt()).type_as(x).contiguous());
}

}  // namespace graft::model
