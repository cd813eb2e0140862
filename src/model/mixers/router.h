// Chooses each token's experts, and their weights.
//
// The scores are a softmax or a sigmoid of the router's logits. The experts with the highest score + choice_bias are
// chosen, from the best groups if the experts form groups. Their weights are their scores, perhaps normalised, times a
// scale.
#pragma once

#include "model/layers/block_loader.h"

namespace graft::model {

// The load-balancing loss is experts * Σ_e (mean choices of e) * (mean probability of e), where the means are over all
// of a step's tokens and blocks. A first pass over the step takes the sums. The loss is then linear in each token's
// probabilities, so its gradient doesn't depend on how the step is divided into batches. Each tensor is [experts].
struct Routing {
  Tensor choices;
  Tensor probabilities;
  Tensor gradient;  // The loss's gradient for any one token's probabilities. It is undefined during the first pass.
};

class Router {
 public:
  // Each is [tokens, chosen].
  struct Choices {
    Tensor experts;  // int64
    Tensor weights;  // f32
  };

  Router(BlockLoader& block, const MixtureConfig& mixture);

  Modules modules();
  const Linear& linear() const { return linear_; }
  Choices operator()(const MixerCall& call, const ops::Activation& x) const;

 private:
  Tensor scores_of(const MixerCall& call, const ops::Activation& x) const;
  Tensor choose(const Pass& pass, const Tensor& scores) const;

  RouterConfig config_;
  int64_t chosen_;
  Linear linear_;
  std::optional<Constant> choice_bias_;
  // Gemma 4's router reads RMSNorm(x) * input_gain / sqrt(hidden size), and has a scale for each expert's weight.
  std::optional<BareParameter> input_gain_, expert_scales_;
};

}  // namespace graft::model
