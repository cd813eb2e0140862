// Mamba-2, a state-space layer, in which each head keeps a matrix of fixed size in place of keys and values.
//
// One projection gives a gate z, the scan's inputs x, B and C, and each head's step. x, B and C pass a short causal
// convolution and SiLU, and then the scan (ops::Backend::state_space). Its result is multiplied by SiLU(z) and
// normalised before the output projection.
#pragma once

#include "model/layers/block_loader.h"

namespace graft::model {

class Mamba final : public Mixer {
 public:
  Mamba(BlockLoader& block, MambaConfig config);

  Modules modules() override;
  MixerTraits traits() const override;
  MixerMemory memory(const Adapter& adapter, int64_t ranks) const override;
  Tensor partial(const MixerCall& call, const ops::Activation& x) const override;
  ops::Activation finish(const Pass& pass, const Tensor& sum) const override { return out_.finish(pass, sum); }

 private:
  ops::Activation gate_and_normalize(const Pass& pass, const Tensor& gate, const Tensor& scanned) const;

  MambaConfig config_;
  Linear in_, out_;
  std::optional<NormLayer> norm_;
  BareParameter convolution_;
  std::optional<BareParameter> convolution_bias_;
  // A head's step is Δ = softplus(its input + step_bias), and its state decays by exp(-exp(log_rate) * Δ).
  BareParameter log_rate_, step_bias_, skip_;
};

}  // namespace graft::model
