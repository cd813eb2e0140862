// The machine's GPUs, and the backend for them. CMake links gpu.cpp or no_gpu.cpp, so callers need no #ifdef.
#pragma once

#include <memory>
#include <string>

#include "ops/backend.h"

namespace graft::ops::cuda {

struct Gpu {
  std::string name;
  int capability = 0;  // 80 for sm_80.
  int64_t bytes = 0;

  bool is_supported() const { return capability >= kOldest; }
  bool has_bf16() const { return capability >= 80; }  // Flash attention starts there too.

  static constexpr int kOldest = 75;  // The T4.
};

struct Memory {
  int64_t free = 0;  // This includes memory that LibTorch's allocator has cached and isn't using.
  int64_t peak = 0;  // The most that this process's tensors have taken at once.
};

// The result of comparing one kernel with its reference implementation on the device.
struct Check {
  std::string name;
  double error = 0;  // The largest difference, divided by the largest expected magnitude.
  double tolerance = 0;
  std::string failure;  // Why the reference is used instead. Empty if the kernel passed.

  bool passed() const { return failure.empty(); }
};

// The CUDA version and the architectures that the kernels were compiled for. Empty in a build without them.
std::string build_description();

// Lists the visible GPUs. Without a driver, or in a build without CUDA, the list is empty.
std::vector<Gpu> gpus();

// Makes GPU number `local_rank` the current device. Throws InputError if there is no such GPU.
at::Device select_gpu(int64_t local_rank);

Memory memory_of(at::Device gpu);

// Keeps LibTorch's allocator from caching the last of the GPU's free memory, which NCCL and the kernels that CUDA loads
// on demand take from the driver.
void limit_allocator(at::Device gpu);

// Returns the fused backend for activations of this type (bf16, f16 or f32) on this GPU. It first compares each kernel
// with its reference implementation there, and for any that differs it warns and uses the reference. The backend must
// outlive every autograd graph that it helped to build.
std::unique_ptr<Backend> make_backend(at::Device gpu, at::ScalarType type);

// Returns the same backend for CPU tensors, with the kernels run over an emulated grid, for tests and rehearsals at
// tiny sizes. This function is in the target graft_cuda_emulation; the rest of this header is in graft_cuda.
std::unique_ptr<Backend> make_emulated_backend(at::ScalarType type);

// The type that make_backend and make_emulated_backend return: a backend with the results of its kernels' checks.
class CheckedBackend : public Backend {
 public:
  using Backend::Backend;

  std::vector<Check> checks;
};

// Returns a CheckedBackend's results, and nothing for any other backend.
inline std::vector<Check> checks_of(const Backend& backend) {
  const auto* checked = dynamic_cast<const CheckedBackend*>(&backend);
  return checked != nullptr ? checked->checks : std::vector<Check>();
}

}  // namespace graft::ops::cuda
