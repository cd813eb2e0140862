#include "model/mixers/mamba.h"

#include <ATen/ops/softplus.h>

#include <numeric>

namespace graft::model {

Mamba::Mamba(BlockLoader& block, MambaConfig config) : config_(std::move(config)) {
  const kernels::RecurrentHeads& heads = config_.heads;
  const std::string& prefix = config_.prefix;
  const std::vector<int64_t> convolved = {heads.value_width(), heads.key_width(), heads.key_width()};
  in_ = block.column_parallel({prefix + "in_proj"}, block.config().hidden, config_.sections(), config_.in_bias);
  out_ = block.row_parallel(prefix + "out_proj", heads.value_width(), config_.out_bias);
  if (config_.norm_groups > 0) norm_ = block.sharded_norm(prefix + "norm", heads.value_width(), block.config().norm);
  convolution_ = block.bare(prefix + "conv1d.weight", convolved, {1, config_.taps});
  if (config_.convolution_bias) convolution_bias_ = block.bare(prefix + "conv1d.bias", convolved).starting_at(0);
  // These are transformers' starting values.
  log_rate_ = block.bare(prefix + "A_log", {heads.value});
  log_rate_.draw = [](int64_t count, uint64_t) { return at::arange(1, count + 1, at::kFloat).log(); };
  step_bias_ = block.bare(prefix + "dt_bias", {heads.value}).starting_at(1);
  skip_ = block.bare(prefix + "D", {heads.value}).starting_at(1);
}

Modules Mamba::modules() {
  Modules modules{.linears = {&in_, &out_}, .bare = {&convolution_, &log_rate_, &step_bias_, &skip_}};
  if (norm_) modules.norms.push_back(&*norm_);
  if (convolution_bias_) modules.bare.push_back(&*convolution_bias_);
  return modules;
}

// A rank must have whole groups, both of B and C and of the norm.
MixerTraits Mamba::traits() const {
  const kernels::RecurrentHeads& heads = config_.heads;
  return {.state_values = (config_.taps - 1) * heads.packed_width() + heads.state_size(),
          .heads = std::gcd(heads.key, config_.norm_groups)};
}

// The convolution, its activation and the norm are computed again in the backward pass. What is stored is the input
// projection, the scan's result, and the norm's input.
MixerMemory Mamba::memory(const Adapter& adapter, int64_t ranks) const {
  const kernels::RecurrentHeads& heads = config_.heads;
  const int64_t adapters = in_.adapter_values(adapter, ranks) + out_.adapter_values(adapter, ranks);
  const int64_t of_norm = norm_ && !config_.gates_after_norm ? heads.value_width() : 0;
  return {.stored = (in_.width() + heads.value_width() + of_norm + 4 * heads.value) / ranks + adapters,
          .working = (2 * in_.width() + 2 * heads.packed_width()) / ranks};
}

ops::Activation Mamba::gate_and_normalize(const Pass& pass, const Tensor& gate, const Tensor& scanned) const {
  const auto gated = [&](const ops::Activation& y) {
    return pass.backend.activate(pass.backend.side_by_side({gate, y}), kernels::Nonlinearity::kSilu, /*gated=*/true);
  };
  if (!norm_) return gated(scanned);
  const int64_t group_size = config_.heads.value_width() / config_.norm_groups;
  if (config_.gates_after_norm) return gated(norm_->by_group(pass, scanned, group_size));
  return norm_->by_group(pass, gated(scanned).value, group_size);
}

Tensor Mamba::partial(const MixerCall& call, const ops::Activation& x) const {
  const Pass& pass = call.pass;
  const ops::Backend& backend = pass.backend;
  const int64_t ranks = in_.parts[0].partition.ranks;
  const kernels::RecurrentHeads heads = config_.heads.shard(ranks);
  // A sequence's state is the convolution's history, and then the heads' matrices.
  const int64_t history = (config_.taps - 1) * heads.packed_width();

  const ops::Activation wide = in_.with_scaled_sections(pass, in_(pass, x, &call.overlap.in), config_.section_scales);
  const auto inputs = wide.value.split_with_sizes({heads.value_width(), heads.packed_width(), heads.value}, 1);
  ops::Activation convolved = backend.causal_convolution(inputs[1], convolution_.value, call.recurrence({0, history}));
  if (convolution_bias_) convolved = backend.recomputed_scale_shift(convolved, {}, convolution_bias_->value);
  const ops::Activation x_b_c = backend.activate(convolved, kernels::Nonlinearity::kSilu, /*gated=*/false);
  const Tensor step =
      at::softplus(inputs[2].to(at::kFloat) + step_bias_.value).clamp(config_.least_step, config_.most_step);
  const Tensor scanned = backend.state_space(x_b_c, -log_rate_.value.exp() * step, step, skip_.value, heads,
                                             call.recurrence({history, heads.state_size()}));
  return out_.partial(pass, gate_and_normalize(pass, inputs[0], scanned), &call.overlap.out);
}

}  // namespace graft::model
