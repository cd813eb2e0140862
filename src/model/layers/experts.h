// A mixture of experts: a router sends each token to a few MLPs, and their outputs are summed with its weights.
#pragma once

#include "model/layers/mlp.h"

namespace graft::model {

// The load-balancing loss is experts * Σ_e (mean choices of e) * (mean probability of e), where the means are over all
// of a step's tokens and blocks. A first pass over the step takes the sums. The loss is then linear in each token's
// probabilities, so its gradient doesn't depend on how the step is divided into batches. Each tensor is [experts].
struct Routing {
  Tensor choices;
  Tensor probabilities;
  Tensor gradient;  // The loss's gradient for any one token's probabilities. It is undefined during the first pass.
};

// Each expert is sharded as an MLP is, so every rank has a part of every expert.
class Experts final : public Mixer {
 public:
  Experts(BlockLoader& block, const MixtureConfig& mixture, const MlpConfig& expert);

  Modules modules() override;
  MixerTraits traits() const override { return {.mixes_tokens = false}; }
  MixerMemory memory(const Adapter& adapter, int64_t ranks) const override;
  Tensor partial(const MixerCall& call, const ops::Activation& x) const override;
  ops::Activation finish(const Pass& pass, const Tensor& sum) const override;

 private:
  struct Shared {
    Mlp expert;
    Linear gate;
  };
  using Layer = const Linear& (Mlp::*)() const;

  Tensor mix(const Pass& pass, const Adapter& adapter, const ops::Activation& x, const Tensor& router_logits) const;
  Tensor product(const Pass& pass, const Adapter& adapter, Layer layer, const ops::Activation& x,
                 const std::vector<int64_t>& rows) const;

  int64_t chosen_, hidden_, intermediate_;
  bool normalizes_;
  Linear router_;
  std::vector<Mlp> experts_;
  std::optional<Shared> shared_;
};

}  // namespace graft::model
