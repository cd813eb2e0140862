// Process groups and their collectives, as the rest of the engine sees them.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace graft::parallel {

// A process group. All its ranks must make the same calls in the same order, on contiguous tensors of the same shape.
// The base class is the group of one process, whose collectives do nothing.
class Group {
 public:
  using Wait = std::function<void()>;
  using Allocate = std::function<at::Tensor(int64_t bytes)>;  // Returns a tensor of that many bytes.

  virtual ~Group() = default;

  virtual int64_t rank() const { return 0; }
  virtual int64_t size() const { return 1; }

  // Starts an in-place all-reduce (a sum) of `partial`. The tensor holds the sum once the returned Wait has been
  // called.
  [[nodiscard]] virtual Wait start_all_reduce(const at::Tensor& /*partial*/) const {
    return [] {};
  }
  void all_reduce(const at::Tensor& partial) const { start_all_reduce(partial)(); }
  // Replaces each value with its maximum over the ranks.
  virtual void all_reduce_max(const at::Tensor& /*values*/) const {}
  // Starts an in-place all-gather. `flat` consists of size() equal pieces, and rank i contributes piece i.
  [[nodiscard]] virtual Wait start_all_gather(const at::Tensor& /*flat*/) const {
    return [] {};
  }
  void all_gather(const at::Tensor& flat) const { start_all_gather(flat)(); }
  // Starts an in-place reduce-scatter. On rank i, piece i of `flat` becomes the sum of all the ranks' pieces i.
  [[nodiscard]] virtual Wait start_reduce_scatter(const at::Tensor& /*flat*/, const Allocate& /*scratch*/) const {
    return [] {};
  }
};

// The groups that one rank belongs to. Ranks of a tensor-parallel group are adjacent:
//   global rank = tensor rank + tensor size * data rank
struct Groups {
  const Group& all;
  const Group& tensor;  // Tensor parallelism: the ranks hold different shards and take the same rows.
  const Group& data;    // Data parallelism: the ranks hold the same shard and take different rows.

  static Groups alone(const Group& one) { return {one, one, one}; }
};

}  // namespace graft::parallel
