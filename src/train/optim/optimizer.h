// The optimiser.
#pragma once

#include "train/optim/flat_parameters.h"

namespace graft::train {

// PyTorch's AdamW. When it is sharded, it is ZeRO-1: each rank of `data` keeps the moments of an equal part of the
// buffers, updates that part, and then all-gathers the weights.
class AdamW {
 public:
  AdamW(const FlatParameters& parameters, const ops::Backend& backend, const parallel::Group& data, bool sharded);

  // Updates the weights and zeroes the gradients. See ops::AdamWState for `gradient_scale`.
  void step(kernels::AdamWStep step, const Tensor& gradient_scale);

  const Tensor& mean() const { return own_.mean; }
  const Tensor& variance() const { return own_.variance; }

 private:
  const FlatParameters& parameters_;
  const ops::Backend& backend_;
  const parallel::Group& data_;
  int64_t first_ = 0;
  ops::AdamWState own_;
};

}  // namespace graft::train
