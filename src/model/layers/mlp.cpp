#include "model/layers/mlp.h"

namespace graft::model {

Mlp::Mlp(BlockLoader& block, const MlpConfig& config)
    : nonlinearity_(config.nonlinearity),
      gated_(config.gated),
      in_(block.column_parallel(config.in, block.config().hidden, std::vector(gated_ ? 2 : 1, config.intermediate),
                                config.bias)),
      out_(block.row_parallel(config.out, config.intermediate, config.bias)) {
  in_.bias_setting = out_.bias_setting = config.bias_setting;
}

// The activation is computed again in the backward pass, so only its input is stored.
MixerMemory Mlp::memory(const Adapter& adapter, int64_t ranks) const {
  const int64_t wide = in_.width() / ranks;
  const int64_t adapters =
      in_.adapter_values(adapter, ranks, /*feeds_activation=*/true) + out_.adapter_values(adapter, ranks);
  return {.stored = wide + adapters, .working = 2 * wide};
}

Tensor Mlp::partial(const MixerCall& call, const ops::Activation& x) const {
  const Pass& pass = call.pass;
  const ops::Activation wide = in_(pass, x, &call.overlap.in);
  return out_.partial(pass, activate(pass, wide), &call.overlap.out);
}

}  // namespace graft::model
