#pragma once

#include "model/batch.h"
#include "model/config.h"
#include "model/linear.h"

namespace graft::model {

// What the stages share during one pass over a batch.
struct Pass {
  const Config& config;
  const ops::Backend& backend;
  const Batch& batch;
  Tensor turns;  // RoPE's cosines and sines for each token, if the model has it.
};

struct NormLayer {
  std::string name;
  ops::Norm norm;
};

// Half a block: x + out(mix(in(norm(x)))), where `mix` is attention or the MLP's activation.
//
// Its parts meet where tensor parallelism sums over ranks: at the gradient of `enter`'s result, and at
// the result of `partial`. A schedule calls them in order, and runs those sums.
struct Stage {
  enum class Kind { kAttention, kMlp };

  Kind kind;
  int64_t block;
  NormLayer norm;
  Linear in;
  Linear out;

  // The last stage keeps only the tokens in Batch::outputs: no attention follows that could look at the others.
  Tensor select(const Pass& pass, const Tensor& x) const;
  ops::Activation enter(const Pass& pass, const Tensor& selected) const;
  Tensor partial(const Pass& pass, const ops::Activation& entered) const;
  Tensor finish(const Pass& pass, const Tensor& selected, const Tensor& sum) const;
};

}  // namespace graft::model
