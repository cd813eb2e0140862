#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace graft::parallel {

// Ranks that compute together. All of them must make the same calls in the same order, on contiguous tensors of one
// shape. This class itself is the group of one process, where there is nothing to do.
class Group {
 public:
  using Wait = std::function<void()>;

  virtual ~Group() = default;

  virtual int64_t rank() const { return 0; }
  virtual int64_t size() const { return 1; }

  // Starts replacing `partial` with its sum over the ranks. It holds the sum once the result has been called.
  [[nodiscard]] virtual Wait start_all_reduce(const at::Tensor& /*partial*/) const {
    return [] {};
  }
  void all_reduce(const at::Tensor& partial) const { start_all_reduce(partial)(); }
  // Replaces each value with the largest that any rank has there.
  virtual void all_reduce_max(const at::Tensor& /*values*/) const {}
  // `flat` is size() equal pieces. Fills in each of the others from the rank that it belongs to.
  virtual void all_gather(const at::Tensor& /*flat*/) const {}
};

// A rank's groups. Ranks of one tensor group are adjacent: rank = tensor rank + tensor size * data rank.
struct Groups {
  const Group& all;
  const Group& tensor;  // Each has a shard of the model, and they take the same rows.
  const Group& data;    // Each has the same shard, and they take different rows.

  static Groups alone(const Group& one) { return {one, one, one}; }
};

}  // namespace graft::parallel
