// Gated DeltaNet: linear attention, in which each head keeps a matrix of fixed size in place of keys and values.
//
// Q, K and V pass a short causal convolution and SiLU, and then the gated delta rule (ops::Backend::delta_rule). Each
// head of the result is normalised and multiplied by SiLU(z) before the output projection.
#pragma once

#include "model/layers/block_loader.h"

namespace graft::model {

class DeltaRule final : public Mixer {
 public:
  DeltaRule(BlockLoader& block, const DeltaRuleConfig& config);

  Modules modules() override { return {{&norm_}, {&in_, &out_}, {&convolution_, &log_rate_, &step_bias_}}; }
  MixerTraits traits() const override;
  MixerMemory memory(const Adapter& adapter, int64_t ranks) const override;
  Tensor partial(const MixerCall& call, const ops::Activation& x) const override;
  ops::Activation finish(const Pass& pass, const Tensor& sum) const override { return out_.finish(pass, sum); }

 private:
  int64_t history_size(const kernels::RecurrentHeads& heads) const { return (taps_ - 1) * heads.packed_width(); }

  kernels::RecurrentHeads heads_;
  int64_t taps_;
  Linear in_;  // Its outputs are Q, K and V, the gate z, and each value head's b and a.
  Linear out_;
  NormLayer norm_;
  BareParameter convolution_;
  // A value head's state decays by exp(-exp(log_rate) * softplus(a + step_bias)) at each token.
  BareParameter log_rate_, step_bias_;
};

}  // namespace graft::model
