#include "cli/compute.h"

#include <ATen/Parallel.h>

#include "base/system.h"
#include "cli/threads_option.h"
#include "kernels/cpu/simd.h"
#include "ops/cpu/backend.h"
#include "ops/half_precision.h"

namespace graft::cli {

void Compute::declare(Options& options) {
  options.insert(options.end(), {{.name = "device",
                                  .target = &device,
                                  .help = "Where to compute",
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
  if (device == "cuda") throw InputError("--device cuda: this build runs on the CPU only; use --device cpu");
  const bool fused = kernels == "fused";
  if (precision == "auto")
    precision = fused && work == Work::kFrozenWeights && kernels::cpu::int16_is_faster() ? "int16" : "fp32";
  if (precision == "int16" && !fused) throw InputError("--precision int16 needs --kernels fused");
  if (precision == "int16" && work == Work::kTrainedWeights) {
    throw InputError("--precision int16 is for frozen weights, and this run has none; use fp32");
  }
  at::set_num_threads(thread_count());
  if (is_half()) {
    const at::ScalarType type = precision == "fp16" ? at::kHalf : at::kBFloat16;
    if (!fused) return std::make_unique<ops::HalfPrecision<ops::Backend>>(type);
    return std::make_unique<ops::HalfPrecision<ops::CpuBackend>>(type, ops::Precision::kFp32);
  }
  if (!fused) return std::make_unique<ops::Backend>();
  return std::make_unique<ops::CpuBackend>(precision == "int16" ? ops::Precision::kInt16 : ops::Precision::kFp32);
}

}  // namespace graft::cli
