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
    Tensor log_sums, random_state, unused;  // The backward pass needs these. The first is f32 [heads, tokens].
  };
};

// cuBLAS's arguments for C += scale * A B with C in f32, for a batch of matrices. They are column-major.
struct WideProduct {
  struct Operand {
    Tensor values;  // Its first value is the matrix's.
    bool is_transposed = false;
    int64_t leading_dimension = 0;
    int64_t batch_stride = 0;
  };

  // Takes ATen's row-major matrices, each of which may have a batch axis in front.
  static WideProduct of(const Tensor& sum, const Tensor& left, const Tensor& right, double scale);

  int64_t batch, m, n, k;
  Operand a, b, c;
  float scale;
};

// The default methods call ATen's fused kernels, which need a GPU. The emulation overrides them.
class Platform {
 public:
  Platform(at::Device device, gpu::Kernels kernels) : device(device), kernels(kernels) {}
  virtual ~Platform() = default;

  virtual std::string name() const = 0;
  virtual gpu::Stream stream() const = 0;  // The stream on which ATen queues this thread's work.

  virtual void add_product(const WideProduct& product) const = 0;
  // One 16-bit product for each group. `ends` is int32, and says where each group ends: among the rows of `a` if `b` is
  // [groups, k, n], and otherwise along the inner dimension, which makes the result [groups, m, n].
  virtual Tensor grouped_product(const Tensor& a, const Tensor& b, const Tensor& ends) const;
  virtual Flash::Result attend(const Flash& flash) const;
  virtual std::tuple<Tensor, Tensor, Tensor> attend_backward(const Flash& flash, const Flash::Result& result,
                                                             const Tensor& d_out) const;

  at::Device device;
  gpu::Kernels kernels;
  // Without it, `attend` is ATen's memory-efficient attention, whose log_sums have a layout of their own.
  bool has_flash = true;
};

std::shared_ptr<Platform> gpu_platform(at::Device gpu);  // Defined in graft_cuda, if GRAFT_CUDA is on.
std::shared_ptr<Platform> emulated_platform();           // Defined in graft_cuda_emulation.

}  // namespace graft::ops::cuda
