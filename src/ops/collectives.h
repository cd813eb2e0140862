// Sums over ranks inside a graph. Each is the other's backward pass.
#pragma once

#include "ops/autograd.h"

namespace graft::ops {

inline Tensor summed_copy(const Tensor& partial, const parallel::Group& group) {
  Tensor sum = data_of(partial).clone(at::MemoryFormat::Contiguous);
  group.sum(sum);
  return sum;
}

// Where the ranks' terms become one value that all of them go on with.
inline Tensor sum_over(const parallel::Group& group, const Tensor& partial) {
  return differentiable(summed_copy(partial, group), {partial}, [](const Tensor& d_sum) { return std::vector{d_sum}; });
}

// Where a value that all ranks have enters each rank's own part of the work.
inline Tensor spread_over(const parallel::Group& group, const Tensor& x) {
  return differentiable(x, {x}, [&group](const Tensor& d_x) { return std::vector{summed_copy(d_x, group)}; });
}

}  // namespace graft::ops
