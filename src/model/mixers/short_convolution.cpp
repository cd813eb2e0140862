#include "model/mixers/short_convolution.h"

namespace graft::model {

ShortConvolution::ShortConvolution(BlockLoader& block, const ShortConvolutionConfig& config)
    : channels_(block.config().hidden),
      taps_(config.taps),
      in_(block.column_parallel({config.in}, channels_, {channels_, channels_, channels_})),
      out_(block.row_parallel(config.out, channels_)),
      convolution_(block.bare(config.convolution, {channels_}, {1, taps_})) {}

// It stores B, C and x, the convolution's input and output, and the gated output.
MixerMemory ShortConvolution::memory(const Adapter& adapter, int64_t ranks) const {
  const int64_t adapters = in_.adapter_values(adapter, ranks) + out_.adapter_values(adapter, ranks);
  return {.stored = 6 * channels_ / ranks + adapters, .working = 6 * channels_ / ranks};
}

Tensor ShortConvolution::partial(const MixerCall& call, const ops::Activation& x) const {
  const Pass& pass = call.pass;
  const std::vector<Tensor> b_c_x = in_(pass, x, &call.overlap.in).value.chunk(3, 1);
  const ops::Recurrence recurrence{pass.batch.segments, call.states, pass.batch.state_slots};
  const Tensor convolved = pass.backend.causal_convolution(b_c_x[0] * b_c_x[2], convolution_.value, recurrence).value;
  return out_.partial(pass, b_c_x[1] * convolved, &call.overlap.out);
}

}  // namespace graft::model
