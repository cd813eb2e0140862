// A stage is one residual branch of a block: x + mixer(norm(x)).
#pragma once

#include "model/layers/mixer.h"

namespace graft::model {

// A schedule calls `enter`, the mixer's `partial` and `finish` in that order. They meet where tensor parallelism
// all-reduces: at the gradient of enter's result, and at the result of partial.
struct Stage {
  int64_t block;
  std::string name;  // Its norm's, or else its first linear layer's.
  std::optional<NormLayer> norm;
  AnyMixer mixer;
  std::optional<NormLayer> output_norm;
  std::optional<Constant> scale;  // Its one value multiplies the stage's whole result, x included.

  ops::Activation enter(const Pass& pass, const Tensor& x, const ops::Residual& residual) const;
  // `next_norm` is the norm that the same rows go through next, or null. A backend may fuse it with the residual sum.
  ops::Stream finish(const Pass& pass, const Tensor& x, const Tensor& sum, const NormLayer* next_norm) const;
};

}  // namespace graft::model
