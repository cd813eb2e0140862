// A mixture of experts: a router sends each token to a few MLPs, and their outputs are summed with its weights.
#pragma once

#include "model/mixers/mlp.h"
#include "model/mixers/router.h"

namespace graft::model {

// Each expert is sharded as an MLP is, so every rank has a part of every expert.
class Experts final : public Mixer {
 public:
  Experts(BlockLoader& block, const MixtureConfig& mixture);

  Modules modules() override;
  MixerTraits traits() const override { return experts_[0].traits(); }
  MixerMemory memory(const Adapter& adapter, int64_t ranks) const override;
  Tensor partial(const MixerCall& call, const ops::Activation& x) const override;
  ops::Activation finish(const Pass& pass, const Tensor& sum) const override;

 private:
  using Layer = const Linear& (Mlp::*)() const;

  Tensor mix(const Pass& pass, const Adapter& adapter, const ops::Activation& x, const Router::Choices& choices) const;
  Tensor product(const Pass& pass, const Adapter& adapter, Layer layer, const ops::Activation& x,
                 const Tensor& ends) const;
  Tensor stacked_biases(const Adapter& adapter, Layer layer) const;

  int64_t chosen_, hidden_;
  Router router_;
  std::optional<NormLayer> input_norm_;  // The router's input doesn't pass it.
  std::vector<Mlp> experts_;
  std::optional<Mlp> shared_;
  std::optional<Linear> shared_gate_;
};

}  // namespace graft::model
