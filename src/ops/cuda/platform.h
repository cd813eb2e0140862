// The interface between the CUDA backend and what it runs on: a GPU, or an emulation of one on the host.
#pragma once

#include <memory>

#include "kernels/cuda/kernels.h"
#include "ops/backend.h"

namespace graft::ops::cuda {

namespace gpu = kernels::cuda;

// The arguments of variable-length causal flash attention. The causal mask is aligned to the end: a segment's last
// query sees all its keys.
struct Flash {
  Tensor q, k, v;                   // [tokens, heads, size]
  Tensor query_bounds, key_bounds;  // int32 [segments + 1]
  // int32 [segments]: the keys that each segment really has, if its bounds span more. Only for the forward pass.
  Tensor key_counts;
  // The most queries, and the most keys, in any one segment.
  int64_t most_queries = 0;
  int64_t most_keys = 0;
  double scale = 1;
  int64_t window = 0;

  struct Result {
    Tensor out;
    Tensor log_sums, random_state, unused;  // The backward pass needs these.
  };
};

// The default methods call cuBLAS and flash attention through ATen, which needs a GPU. The emulation overrides them.
class Platform {
 public:
  Platform(at::Device device, gpu::Kernels kernels) : device(device), kernels(kernels) {}
  virtual ~Platform() = default;

  virtual std::string name() const = 0;
  virtual gpu::Stream stream() const = 0;  // The stream on which ATen queues this thread's work.

  // Multiplies two 16-bit matrices, with a result in f32.
  virtual Tensor wide_product(const Tensor& a, const Tensor& b) const;
  virtual Flash::Result attend(const Flash& flash) const;
  virtual std::tuple<Tensor, Tensor, Tensor> attend_backward(const Flash& flash, const Flash::Result& result,
                                                             const Tensor& d_out) const;

  at::Device device;
  gpu::Kernels kernels;
};

std::shared_ptr<Platform> gpu_platform(at::Device gpu);  // Defined in graft_cuda, if GRAFT_CUDA is on.
std::shared_ptr<Platform> emulated_platform();           // Defined in graft_cuda_emulation.

}  // namespace graft::ops::cuda
