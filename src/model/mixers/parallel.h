// Two mixers that read the same input, and whose results are added: Falcon-H1's Mamba and attention, or Gemma 4's
// experts and MLP.
#pragma once

#include "model/layers/block_loader.h"

namespace graft::model {

class ParallelMixers final : public Mixer {
 public:
  // A branch gives multipliers.output * output_norm(mixer(multipliers.input * norm(x))).
  struct Branch {
    AnyMixer mixer;
    Multipliers multipliers;
    std::optional<NormLayer> norm, output_norm;
  };

  // The first mixer's term must always be as wide as the hidden size. At most one may have a cache, and one a state.
  ParallelMixers(Branch first, Branch second) : branches_{std::move(first), std::move(second)} {}

  Modules modules() override;
  MixerTraits traits() const override;
  MixerMemory memory(const Adapter& adapter, int64_t ranks) const override;
  // Returns the two terms side by side, since each must be all-reduced before its own `finish`.
  Tensor partial(const MixerCall& call, const ops::Activation& x) const override;
  ops::Activation finish(const Pass& pass, const Tensor& sum) const override;

 private:
  std::array<Branch, 2> branches_;
  StageOverlap no_overlap_;  // The schedule's own would all-reduce a branch's result before the two are joined.
};

}  // namespace graft::model
