// The feed-forward network: out(f(in(x))), or when it is gated, out(f(gate(x)) * up(x)).
#pragma once

#include "model/layers/block_loader.h"

namespace graft::model {

class Mlp final : public Mixer {
 public:
  Mlp(BlockLoader& block, const MlpConfig& config);

  Modules modules() override { return {.linears = {&in_, &out_}}; }
  MixerTraits traits() const override;
  MixerMemory memory(const Adapter& adapter, int64_t ranks) const override;
  Tensor partial(const MixerCall& call, const ops::Activation& x) const override;
  ops::Activation finish(const Pass& pass, const Tensor& sum) const override {
    return multiplied(out_.finish(pass, sum), output_scale_);
  }

  // The rest serve a mixture of experts.
  const Linear& in() const { return in_; }
  const Linear& out() const { return out_; }
  int64_t ranks() const { return out_.parts[0].partition.ranks; }
  ops::Activation activate(const Pass& pass, const ops::Activation& wide) const {
    return pass.backend.activate(wide, nonlinearity_, gated_);
  }
  bool is_changed_by(const Adapter& adapter) const { return in_.is_changed_by(adapter) || out_.is_changed_by(adapter); }

 private:
  kernels::Nonlinearity nonlinearity_;
  bool gated_;
  double gate_scale_, output_scale_;
  Linear in_, out_;
};

}  // namespace graft::model
