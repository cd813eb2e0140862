// The platform of a real GPU. This is the only file of the backend that needs CUDA's headers.
#include <ATen/Context.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDADataType.h>
#include <ATen/cuda/Exceptions.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/TypeCast.h>
#include <cublas_v2.h>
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
  explicit GpuPlatform(at::Device gpu) : Platform(gpu, gpu::gpu_kernels()) {
    has_flash = describe(gpu.index()).has_bf16();
  }

  std::string name() const override { return describe(device.index()).name; }
  gpu::Stream stream() const override {
    return {c10::cuda::getCurrentCUDAStream(device.index()).stream(), device.index()};
  }

  // ATen's product with an f32 result can add to a tensor only in some of its versions, so this calls cuBLAS itself.
  void add_product(const WideProduct& product) const override {
    const auto& [batch, m, n, k, a, b, c, scale] = product;
    const auto operation = [](const WideProduct::Operand& x) { return x.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
    const auto narrow = [](int64_t size) { return c10::checked_convert<int>(size, "int"); };
    const cudaDataType type = at::cuda::ScalarTypeToCudaDataType(a.values.scalar_type());
    const float one = 1;
    const c10::cuda::CUDAGuard on_gpu(device);
    TORCH_CUDABLAS_CHECK(cublasGemmStridedBatchedEx(
        at::cuda::getCurrentCUDABlasHandle(), operation(a), operation(b), narrow(m), narrow(n), narrow(k), &scale,
        a.values.data_ptr(), type, narrow(a.leading_dimension), a.batch_stride, b.values.data_ptr(), type,
        narrow(b.leading_dimension), b.batch_stride, &one, c.values.data_ptr(), CUDA_R_32F, narrow(c.leading_dimension),
        c.batch_stride, narrow(batch), CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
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
  // NVIDIA's images turn TF32 on, and fp32 would then err by 5e-4.
  at::globalContext().setAllowTF32CuBLAS(false);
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

void limit_allocator(at::Device gpu) {
  constexpr int64_t kLeftFree = int64_t{512} << 20;
  const int64_t in_use = c10::cuda::CUDACachingAllocator::getDeviceStats(gpu.index()).allocated_bytes[0].current;
  const auto limit = static_cast<double>(in_use + memory_of(gpu).free - kLeftFree);
  const double fraction = limit / static_cast<double>(describe(gpu.index()).bytes);
  c10::cuda::CUDACachingAllocator::setMemoryFraction(std::clamp(fraction, 0.0, 1.0), gpu.index());
}

std::shared_ptr<Platform> gpu_platform(at::Device gpu) { return std::make_shared<GpuPlatform>(gpu); }

std::unique_ptr<Backend> make_backend(at::Device gpu, at::ScalarType type) {
  return make_checked_backend(gpu_platform(gpu), type);
}

}  // namespace graft::ops::cuda
