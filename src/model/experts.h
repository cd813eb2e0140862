// A mixture of experts in place of a block's MLP.
#pragma once

#include "model/config.h"
#include "model/linear.h"

namespace graft::model {

// The auxiliary loss is experts * Σ_e (mean choices of e) * (mean probability of e), over all of a step's tokens and
// blocks. A first pass over the step takes the sums. The loss is then linear in each token's probabilities, so its
// gradient doesn't depend on how the step is cut into batches. Each tensor is [experts].
struct Routing {
  Tensor choices;
  Tensor probabilities;
  Tensor gradient;  // Of a token's probabilities. Undefined during the first pass.
};

struct Expert {
  Linear in;
  Linear out;
};

struct Experts {
  std::vector<Expert> each;  // Empty in a dense block.
  // PEFT adapts all the experts at once. A is [experts, rank, in] and B is [out, rank, experts], each flattened to a
  // matrix, and gate and up share their A.
  std::optional<LowRank> in_adapter, out_adapter;
  Cut in_cut, out_cut;

  // With its share of those adapters.
  Expert adapted(int64_t index) const;
  // The weighted sum of each token's chosen experts. `routing` may be null.
  Tensor mix(const Config& config, const ops::Backend& backend, const ops::Activation& x, const Tensor& router_logits,
             Routing* routing) const;
};

}  // namespace graft::model
