// Collectives on single values, and Megatron's two differentiable all-reduces.
#pragma once

#include "ops/autograd.h"

namespace graft::ops {

// Returns the largest `value` that any rank has.
inline int64_t max_over(const parallel::Group& group, int64_t value) {
  const Tensor values = at::tensor(value);
  group.all_reduce_max(values);
  return *values.data_ptr<int64_t>();
}

inline Tensor all_reduced_copy(const Tensor& partial, const parallel::Group& group) {
  Tensor sum = data_of(partial).clone(at::MemoryFormat::Contiguous);
  group.all_reduce(sum);
  return sum;
}

// Sums the ranks' terms into one value that all of them continue with. The backward pass is the identity.
inline Tensor reduce_from_shards(const parallel::Group& group, const Tensor& partial) {
  return differentiable(all_reduced_copy(partial, group), {partial},
                        [](const Tensor& d_sum) { return std::vector{d_sum}; });
}

// Marks where a value that all ranks have enters their shards' work. The backward pass all-reduces its gradient.
inline Tensor copy_to_shards(const parallel::Group& group, const Tensor& x) {
  return differentiable(x, {x}, [&group](const Tensor& d_x) { return std::vector{all_reduced_copy(d_x, group)}; });
}

}  // namespace graft::ops
