// The check at first use, which tries each CUDA operation against its reference implementation.
#include "base/log.h"
#include "ops/cuda/trials.h"

namespace graft::ops::cuda {

std::unique_ptr<CudaBackend> make_checked_backend(const std::shared_ptr<const Platform>& platform,
                                                  at::ScalarType type) {
  auto backend = std::make_unique<CudaBackend>(platform, type);
  CudaBackend on_trial(platform, type, kTrialScratch);
  for (size_t index = 0; index < kOperations; ++index) {
    const auto operation = static_cast<Operation>(index);
    const bool needs_16_bits = operation == Operation::kAttention || operation == Operation::kRotaryAttention ||
                               operation == Operation::kExperts;
    if (needs_16_bits && type == at::kFloat) continue;
    Check worst;
    for (uint64_t seed = 0; seed < kQuickTrials && worst.passed(); ++seed) {
      Check check = run_trial(on_trial, operation, seed);
      if (!check.passed() || check.error >= worst.error) worst = std::move(check);
    }
    if (!worst.passed()) {
      log::warn("the kernel for {} is not used on {}, because {}; the slower reference implementation takes its place",
                worst.name, platform->name(), worst.failure);
      backend->use_reference(operation);
      on_trial.use_reference(operation);
    }
    backend->checks.push_back(std::move(worst));
  }
  return backend;
}

}  // namespace graft::ops::cuda
