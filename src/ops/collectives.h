// Sums over ranks inside a graph. Each is the other's backward pass.
#pragma once

#include "ops/autograd.h"

namespace graft::ops {

inline Tensor all_reduced_copy(const Tensor& partial, const parallel::Group& group) {
  Tensor sum = data_of(partial).clone(at::MemoryFormat::Contiguous);
  group.all_reduce(sum);
  return sum;
}

// Where the ranks' terms become one value that all of them go on with.
inline Tensor reduce_from_shards(const parallel::Group& group, const Tensor& partial) {
  return differentiable(all_reduced_copy(partial, group), {partial},
                        [](const Tensor& d_sum) { return std::vector{d_sum}; });
}

// Where a value that all ranks have enters each rank's own part of the work.
inline Tensor copy_to_shards(const parallel::Group& group, const Tensor& x) {
  return differentiable(x, {x}, [&group](const Tensor& d_x) { return std::vector{all_reduced_copy(d_x, group)}; });
}

}  // namespace graft::ops
