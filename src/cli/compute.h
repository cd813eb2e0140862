// The options that choose the device, the threads and the kernels.
#pragma once

#include <memory>

#include "cli/options.h"
#include "ops/backend.h"

namespace graft::cli {

// What the matrix products will mostly be, which decides `--precision auto`.
enum class Work {
  kFrozenWeights,   // Many tokens at once through weights that don't train.
  kTrainedWeights,  // Integers are only for frozen weights.
  kGeneration,      // Too few tokens at once to repay rounding the weights.
};

struct Compute {
  std::string device = "auto";
  std::optional<int64_t> threads;
  std::string kernels = "fused";
  std::string precision = "auto";
  std::optional<int> usual_threads;  // A rank's share of the cores.
  int64_t local_rank = 0;            // Which of the machine's GPUs to take.

  static int64_t gpu_count();  // Of those that this build can use.
  static bool has_gpu() { return gpu_count() > 0; }
  bool may_use_gpu() const { return device != "cpu" && !is_integer(); }
  void declare(Options& options);
  int thread_count() const;
  bool is_integer() const { return precision.starts_with("int"); }
  bool is_half() const { return precision == "bf16" || precision == "fp16"; }
  // Sets the number of threads, and replaces an `auto` precision with its choice. An `auto` device stays, so that
  // run.yaml suits any machine.
  std::unique_ptr<ops::Backend> start(Work work);
};

}  // namespace graft::cli
