// The options that choose the device, the threads and the kernels.
#pragma once

#include <memory>

#include "base/system.h"
#include "options/option.h"
#include "parallel/launch.h"
#include "workflows/inputs/precisions.h"

namespace graft::ops {
class Backend;
}  // namespace graft::ops

namespace graft::workflows {

// What the matrix products will mostly be. It decides what an `auto` precision means.
enum class Work {
  kFrozenWeights,   // Many tokens at once go through weights that don't train.
  kEvaluation,      // As kFrozenWeights, but the result should be nearly the same on every processor.
  kTrainedWeights,  // The weights train too, which rules out some integer precisions.
  kPretraining,     // As kTrainedWeights, but Megatron's options mean fp32 unless they ask for 16 bits.
  kGeneration,      // There are too few tokens at once to repay rounding the weights.
};

struct Compute {
  std::string device = "auto";
  std::optional<int64_t> threads;
  std::string kernels = "fused";
  std::string precision = "auto";
  std::optional<int> usual_threads;  // The default for `threads`: this rank's share of the cores.
  int64_t local_rank = 0;            // Which of the machine's GPUs to take.
  bool imitates_half = false;  // Set by start(): the CPU has no kernels for this 16-bit precision, and only rounds.

  static int64_t gpu_count();  // Counts only the GPUs that this build can use.
  static bool has_gpu() { return gpu_count() > 0; }
  bool may_use_gpu() const { return device != "cpu" && !is_integer(); }
  void declare(Options& options);
  // Takes this rank's share of the machine: its cores and its GPU.
  void place_on(const parallel::Launch& launch) {
    usual_threads = launch.threads();
    local_rank = launch.local_rank;
  }
  int thread_count() const { return threads ? static_cast<int>(*threads) : usual_threads.value_or(usable_cores()); }
  bool is_integer() const { return precision != "auto" && precision_named(precision).is_integer(); }
  bool is_half() const { return precision != "auto" && precision_named(precision).is_half(); }
  // Sets the number of threads, and replaces an `auto` precision with its choice. An `auto` device stays, so that
  // run.yaml suits any machine.
  std::unique_ptr<ops::Backend> start(Work work);
};

// The most that a command which generates may take for its KV cache: half of the device's free memory.
int64_t cache_budget(const ops::Backend& backend);

}  // namespace graft::workflows
