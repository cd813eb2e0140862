#include "model/mixers/mlp.h"

namespace graft::model {
namespace {

// Where gate and up alternate, they are sharded as one section.
std::vector<int64_t> input_sections(const MlpConfig& config) {
  if (config.nonlinearity == kernels::Nonlinearity::kClampedSwiglu) return {2 * config.intermediate};
  return std::vector(config.gated ? 2 : 1, config.intermediate);
}

}  // namespace

Mlp::Mlp(BlockLoader& block, const MlpConfig& config)
    : nonlinearity_(config.nonlinearity),
      gated_(config.gated),
      gate_scale_(config.gate_scale),
      output_scale_(config.output_scale) {
  BlockLoader loader = config.transposed ? block.with_transposed_weights() : block;
  in_ = loader.column_parallel(config.in, block.config().hidden, input_sections(config), config.bias);
  out_ = loader.row_parallel(config.out, config.intermediate, config.bias);
  in_.bias_setting = out_.bias_setting = config.bias_setting;
}

// A shard's edge must not fall between a gate and the up that follows it.
MixerTraits Mlp::traits() const {
  const bool alternates = nonlinearity_ == kernels::Nonlinearity::kClampedSwiglu;
  return {.mixes_tokens = false, .heads = alternates ? out_.parts[0].partition.sections[0] : 0};
}

// The activation is computed again in the backward pass, so only its input is stored.
MixerMemory Mlp::memory(const Adapter& adapter, int64_t ranks) const {
  const int64_t wide = in_.width() / ranks;
  const int64_t adapters =
      in_.adapter_values(adapter, ranks, /*feeds_activation=*/gate_scale_ == 1) + out_.adapter_values(adapter, ranks);
  return {.stored = wide + adapters, .working = 2 * wide};
}

Tensor Mlp::partial(const MixerCall& call, const ops::Activation& x) const {
  const Pass& pass = call.pass;
  const ops::Activation wide = in_.with_scaled_sections(pass, in_(pass, x, &call.overlap.in), {gate_scale_, 1});
  return out_.partial(pass, activate(pass, wide), &call.overlap.out);
}

}  // namespace graft::model
