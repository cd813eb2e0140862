// LFM2's gated short convolution: out(C * convolution(B * x)), where one projection gives B, C and x.
#pragma once

#include "model/layers/block_loader.h"

namespace graft::model {

class ShortConvolution final : public Mixer {
 public:
  ShortConvolution(BlockLoader& block, const ShortConvolutionConfig& config);

  Modules modules() override { return {.linears = {&in_, &out_}, .bare = {&convolution_}}; }
  MixerTraits traits() const override { return {.state_values = (taps_ - 1) * channels_, .heads = channels_}; }
  MixerMemory memory(const Adapter& adapter, int64_t ranks) const override;
  Tensor partial(const MixerCall& call, const ops::Activation& x) const override;
  ops::Activation finish(const Pass& pass, const Tensor& sum) const override { return out_.finish(pass, sum); }

 private:
  int64_t channels_, taps_;
  Linear in_, out_;
  BareParameter convolution_;
};

}  // namespace graft::model
