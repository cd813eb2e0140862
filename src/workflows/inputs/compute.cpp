#include "workflows/inputs/compute.h"

#include <ATen/Parallel.h>

#include "base/log.h"
#include "base/spelling.h"
#include "base/system.h"
#include "kernels/cpu/simd.h"
#include "ops/cpu/backend.h"
#include "ops/cuda/device.h"
#include "ops/half_precision.h"
#include "workflows/inputs/threads_option.h"
#include "workflows/inputs/unused_gpu.h"

namespace graft::workflows {
namespace {

at::ScalarType type_of(const std::string& precision) {
  using enum PrecisionTraits::Operands;
  const PrecisionTraits::Operands operands = precision_named(precision).operands;
  return operands == kBf16 ? at::kBFloat16 : operands == kFp16 ? at::kHalf : at::kFloat;
}

std::vector<std::string> precision_choices() {
  std::vector<std::string> names = {"auto"};
  for (const PrecisionTraits& precision : kPrecisions) names.emplace_back(precision.name);
  return names;
}

// Returns what `auto` means on this processor. None of these precisions errs more than bf16.
std::string automatic_cpu_precision(Work work) {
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
                     ops::cuda::Gpu::kOldest);
}

std::unique_ptr<ops::Backend> start_gpu(Compute& compute) {
  if (compute.is_integer())
    throw InputError("{} is for the CPU; with {}, use bf16", spell("precision", compute.precision),
                     spell("device", "cuda"));
  if (!Compute::has_gpu())
    throw InputError("{}: {}; use {}", spell("device", "cuda"), why_no_gpu(), spell("device", "cpu"));
  const at::Device gpu = ops::cuda::select_gpu(compute.local_rank);
  const ops::cuda::Gpu model = ops::cuda::gpus().at(compute.local_rank);
  if (compute.precision == "auto") compute.precision = model.has_bf16() ? "bf16" : "fp16";
  if (type_of(compute.precision) == at::kBFloat16 && !model.has_bf16())
    throw InputError("{}: the {} has no bf16; use fp16 or fp32", spell("precision", compute.precision), model.name);
  if (compute.kernels == "fused") return ops::cuda::make_backend(gpu, type_of(compute.precision));
  return std::make_unique<ops::Backend>(at::device(gpu).dtype(type_of(compute.precision)));
}

}  // namespace

int64_t cache_budget(const ops::Backend& backend) {
  if (backend.device().is_cuda()) return ops::cuda::memory_of(backend.device()).free / 2;
  return std::min(usable_memory() - resident_memory(), address_space_left().value_or(INT64_MAX)) / 2;
}

int64_t Compute::gpu_count() { return std::ranges::count_if(ops::cuda::gpus(), &ops::cuda::Gpu::is_supported); }

void Compute::declare(Options& options) {
  options.insert(
      options.end(),
      {{.name = "device",
        .target = &device,
        .help = "Where to compute; auto is an NVIDIA GPU if there is one",
        .choices = {"auto", "cpu", "cuda"},
        .affects_result = false},
       threads_option(threads),
       {.name = "kernels",
        .target = &kernels,
        .help = "reference computes with plain ATen operations: slow, but a check on the fused kernels",
        .choices = {"fused", "reference"}},
       {.name = "precision",
        .target = &precision,
        .help = "The arithmetic of matrix products. auto is bf16 on a GPU, or fp16 on one without it. On a CPU it is "
                "fp32, except that train takes the fastest that errs no more than bf16, and eval and a file of prompts "
                "take int16 if that is faster",
        .choices = precision_choices()}});
}

std::unique_ptr<ops::Backend> Compute::start(Work work) {
  at::set_num_threads(thread_count());
  if (device == "cuda" || (may_use_gpu() && has_gpu())) return start_gpu(*this);
  if (device == "auto" && !ops::cuda::gpus().empty())
    log::warn("running on the CPU: {}",
              has_gpu() ? fmt::format("{} is not for a GPU", spell("precision", precision)) : why_no_gpu());
  if (may_use_gpu()) check_for_unused_gpu();
  const bool fused = kernels == "fused";
  if (precision == "auto") precision = fused ? automatic_cpu_precision(work) : "fp32";
  if (is_integer() && !fused) throw InputError("{} needs {}", spell("precision", precision), spell("kernels", "fused"));
  const PrecisionTraits& traits = precision_named(precision);
  if (!traits.trains_weights && (work == Work::kTrainedWeights || work == Work::kPretraining)) {
    throw InputError("{} is for frozen weights, and this run has none; use int16-bf16, bf16 or fp32",
                     spell("precision", precision));
  }
  const bool has_half_kernels = traits.on_cpu == ops::Precision::kBf16 && fused && kernels::cpu::bf16_is_faster();
  imitates_half = traits.is_half() && !has_half_kernels;
  if (imitates_half) {
    const at::ScalarType type = type_of(precision);
    if (!fused) return std::make_unique<ops::HalfPrecision<ops::Backend>>(type);
    return std::make_unique<ops::HalfPrecision<ops::CpuBackend>>(type, ops::Precision::kFp32);
  }
  if (!fused) return std::make_unique<ops::Backend>();
  return std::make_unique<ops::CpuBackend>(traits.on_cpu);
}

}  // namespace graft::workflows
