// The platform of a real GPU. This is the only file of the backend that needs CUDA's headers.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>

#include "ops/cuda/backend.h"

namespace graft::ops::cuda {
namespace {

Gpu describe(int index) {
  cudaDeviceProp properties{};
  C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, index));
  return {properties.name, 10 * properties.major + properties.minor, static_cast<int64_t>(properties.totalGlobalMem)};
}

class GpuPlatform : public Platform {
 public:
  explicit GpuPlatform(at::Device gpu) : Platform(gpu, gpu::gpu_kernels()) {}

  std::string name() const override { return describe(device.index()).name; }
  gpu::Stream stream() const override {
    return {c10::cuda::getCurrentCUDAStream(device.index()).stream(), device.index()};
  }
};

}  // namespace

std::string build_description() {
  return fmt::format("CUDA {}.{} for {}", CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10, GRAFT_CUDA_TARGETS);
}

std::vector<Gpu> gpus() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) {  // There is no driver, or no GPU.
    cudaGetLastError();
    return {};
  }
  std::vector<Gpu> found(count);
  for (int index = 0; index < count; ++index) found[index] = describe(index);
  return found;
}

at::Device select_gpu(int64_t local_rank) {
  if (const int64_t count = std::ssize(gpus()); local_rank >= count) {
    throw InputError(
        "rank {} of this machine needs a GPU of its own, but {} can be seen; start fewer ranks, or check "
        "CUDA_VISIBLE_DEVICES",
        local_rank, count);
  }
  const at::Device gpu(at::kCUDA, static_cast<c10::DeviceIndex>(local_rank));
  c10::cuda::set_device(gpu.index());
  at::empty({1}, gpu);  // This initialises LibTorch's allocator, whose statistics memory_of reads.
  return gpu;
}

Memory memory_of(at::Device gpu) {
  const c10::cuda::CUDAGuard on_gpu(gpu);
  size_t free = 0;
  size_t total = 0;
  C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
  const auto stats = c10::cuda::CUDACachingAllocator::getDeviceStats(gpu.index());
  const auto& allocated = stats.allocated_bytes[0];  // Entry 0 is the total over all pools.
  return {static_cast<int64_t>(free) + stats.reserved_bytes[0].current - allocated.current, allocated.peak};
}

std::shared_ptr<Platform> gpu_platform(at::Device gpu) { return std::make_shared<GpuPlatform>(gpu); }

std::unique_ptr<Backend> make_backend(at::Device gpu, at::ScalarType type) {
  return make_checked_backend(gpu_platform(gpu), type);
}

}  // namespace graft::ops::cuda
