#include "cli/compute.h"

#include <ATen/Parallel.h>

#include "base/log.h"
#include "base/system.h"
#include "cli/threads_option.h"
#include "cli/unused_gpu.h"
#include "kernels/cpu/simd.h"
#include "ops/cpu/backend.h"
#include "ops/cuda/device.h"
#include "ops/half_precision.h"

namespace graft::cli {
namespace {

constexpr int kOldestGpu = 80;  // bf16 and flash attention start there.

at::ScalarType type_of(const std::string& precision) {
  return precision == "bf16" ? at::kBFloat16 : precision == "fp16" ? at::kHalf : at::kFloat;
}

std::string why_no_gpu() {
  if (ops::cuda::build_description().empty()) return "this build runs on the CPU only (`make CUDA=1` makes the other)";
  const std::vector<ops::cuda::Gpu> gpus = ops::cuda::gpus();
  if (gpus.empty()) return "no NVIDIA GPU was found (check nvidia-smi and CUDA_VISIBLE_DEVICES)";
  return fmt::format("the {} is sm_{}, and the kernels need sm_{} or newer", gpus[0].name, gpus[0].capability,
                     kOldestGpu);
}

std::unique_ptr<ops::Backend> start_gpu(Compute& compute) {
  if (compute.precision == "int16") throw InputError("--precision int16 is for the CPU; with --device cuda, use bf16");
  if (!Compute::has_gpu()) throw InputError("--device cuda: {}; use --device cpu", why_no_gpu());
  if (compute.precision == "auto") compute.precision = "bf16";
  const at::Device gpu = ops::cuda::select_gpu(compute.local_rank);
  if (compute.kernels == "fused") return ops::cuda::make_backend(gpu, type_of(compute.precision));
  return std::make_unique<ops::Backend>(at::device(gpu).dtype(type_of(compute.precision)));
}

}  // namespace

int64_t Compute::gpu_count() {
  return std::ranges::count_if(ops::cuda::gpus(), [](const auto& gpu) { return gpu.capability >= kOldestGpu; });
}

void Compute::declare(Options& options) {
  options.insert(options.end(), {{.name = "device",
                                  .target = &device,
                                  .help = "Where to compute; auto is an NVIDIA GPU if there is one",
                                  .choices = {"auto", "cpu", "cuda"},
                                  .affects_result = false},
                                 threads_option(threads),
                                 {.name = "kernels",
                                  .target = &kernels,
                                  .help = "reference is plain ATen: slow, and a second opinion",
                                  .choices = {"fused", "reference"}},
                                 {.name = "precision",
                                  .target = &precision,
                                  .help = "Of products with weights; auto is the fastest that errs no more than bf16",
                                  .choices = {"auto", "fp32", "int16", "bf16", "fp16"}}});
}

int Compute::thread_count() const {
  return threads ? static_cast<int>(*threads) : usual_threads.value_or(usable_cores());
}

std::unique_ptr<ops::Backend> Compute::start(Work work) {
  at::set_num_threads(thread_count());
  if (device == "cuda" || (may_use_gpu() && has_gpu())) return start_gpu(*this);
  if (device == "auto" && !ops::cuda::gpus().empty())
    log::warn("running on the CPU: {}", has_gpu() ? "--precision int16 is not for a GPU" : why_no_gpu());
  if (may_use_gpu()) check_for_unused_gpu("--device cpu");
  const bool fused = kernels == "fused";
  if (precision == "auto")
    precision = fused && work == Work::kFrozenWeights && kernels::cpu::int16_is_faster() ? "int16" : "fp32";
  if (precision == "int16" && !fused) throw InputError("--precision int16 needs --kernels fused");
  if (precision == "int16" && work == Work::kTrainedWeights) {
    throw InputError("--precision int16 is for frozen weights, and this run has none; use fp32");
  }
  if (is_half()) {
    const at::ScalarType type = type_of(precision);
    if (!fused) return std::make_unique<ops::HalfPrecision<ops::Backend>>(type);
    return std::make_unique<ops::HalfPrecision<ops::CpuBackend>>(type, ops::Precision::kFp32);
  }
  if (!fused) return std::make_unique<ops::Backend>();
  return std::make_unique<ops::CpuBackend>(precision == "int16" ? ops::Precision::kInt16 : ops::Precision::kFp32);
}

}  // namespace graft::cli
