#include "workflows/inputs/compute.h"

#include <ATen/Parallel.h>

#include "base/log.h"
#include "base/spelling.h"
#include "kernels/cpu/simd.h"
#include "ops/cpu/backend.h"
#include "ops/cuda/device.h"
#include "ops/half_precision.h"
#include "workflows/inputs/threads_option.h"
#include "workflows/inputs/unused_gpu.h"

namespace graft::workflows {
namespace {

constexpr int kOldestGpu = 80;  // bf16 and flash attention start there.

at::ScalarType type_of(const std::string& precision) {
  return precision == "bf16" ? at::kBFloat16 : precision == "fp16" ? at::kHalf : at::kFloat;
}

ops::Precision cpu_precision(const std::string& precision) {
  if (precision == "bf16") return ops::Precision::kBf16;
  if (precision == "int16-bf16") return ops::Precision::kInt16Bf16;
  if (precision == "int16-int8") return ops::Precision::kInt16Int8;
  if (precision == "int8") return ops::Precision::kInt8;
  return precision == "int16" ? ops::Precision::kInt16 : ops::Precision::kFp32;
}

// Of the precisions that err no more than bf16.
std::string fastest_on_cpu(Work work) {
  namespace cpu = kernels::cpu;
  if (work == Work::kGeneration || work == Work::kPretraining) return "fp32";
  // A checkpoint's weights are bf16 values, so rounding them to bf16 would hide small updates from the forward pass.
  if (work == Work::kTrainedWeights) return cpu::bf16_is_faster() ? "int16-bf16" : "fp32";
  if (!cpu::int16_is_faster()) return "fp32";
  if (work == Work::kEvaluation) return "int16";
  if (cpu::runs_amx_kernels()) return "bf16";
  return cpu::int8_is_faster() ? "int16-int8" : "int16";
}

std::string why_no_gpu() {
  if (ops::cuda::build_description().empty()) return "this build runs on the CPU only (`make CUDA=1` makes the other)";
  const std::vector<ops::cuda::Gpu> gpus = ops::cuda::gpus();
  if (gpus.empty()) return "no NVIDIA GPU was found (check nvidia-smi and CUDA_VISIBLE_DEVICES)";
  return fmt::format("the {} is sm_{}, and the kernels need sm_{} or newer", gpus[0].name, gpus[0].capability,
                     kOldestGpu);
}

std::unique_ptr<ops::Backend> start_gpu(Compute& compute) {
  if (compute.is_integer())
    throw InputError("{} is for the CPU; with {}, use bf16", spell("precision", compute.precision),
                     spell("device", "cuda"));
  if (!Compute::has_gpu())
    throw InputError("{}: {}; use {}", spell("device", "cuda"), why_no_gpu(), spell("device", "cpu"));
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
  options.insert(options.end(),
                 {{.name = "device",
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
                   .choices = {"auto", "fp32", "int16", "int16-bf16", "int16-int8", "int8", "bf16", "fp16"}}});
}

std::unique_ptr<ops::Backend> Compute::start(Work work) {
  at::set_num_threads(thread_count());
  if (device == "cuda" || (may_use_gpu() && has_gpu())) return start_gpu(*this);
  if (device == "auto" && !ops::cuda::gpus().empty())
    log::warn("running on the CPU: {}",
              has_gpu() ? fmt::format("{} is not for a GPU", spell("precision", precision)) : why_no_gpu());
  if (may_use_gpu()) check_for_unused_gpu();
  const bool fused = kernels == "fused";
  if (precision == "auto") precision = fused ? fastest_on_cpu(work) : "fp32";
  if (is_integer() && !fused) throw InputError("{} needs {}", spell("precision", precision), spell("kernels", "fused"));
  if (is_integer() && precision != "int16-bf16" && (work == Work::kTrainedWeights || work == Work::kPretraining)) {
    throw InputError("{} is for frozen weights, and this run has none; use int16-bf16, bf16 or fp32",
                     spell("precision", precision));
  }
  imitates_half = is_half() && !(precision == "bf16" && fused && kernels::cpu::bf16_is_faster());
  if (imitates_half) {
    const at::ScalarType type = type_of(precision);
    if (!fused) return std::make_unique<ops::HalfPrecision<ops::Backend>>(type);
    return std::make_unique<ops::HalfPrecision<ops::CpuBackend>>(type, ops::Precision::kFp32);
  }
  if (!fused) return std::make_unique<ops::Backend>();
  return std::make_unique<ops::CpuBackend>(cpu_precision(precision));
}

}  // namespace graft::workflows
