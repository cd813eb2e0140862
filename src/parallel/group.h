#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace graft::parallel {

// The ranks that each hold a shard of the blocks. As it stands it is the group of one process.
class Group {
 public:
  using Wait = std::function<void()>;

  virtual ~Group() = default;

  // Starts replacing `partial` with its sum over the ranks. It holds the sum once the result has been called.
  [[nodiscard]] virtual Wait start_sum(const at::Tensor& /*partial*/) const {
    return [] {};
  }
};

}  // namespace graft::parallel
