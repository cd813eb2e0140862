// Chooses the size of a step's micro-batches, and what they recompute, so that it fits a budget.
// Neither changes the mathematics.
#pragma once

#include "model/layers/decoder.h"

namespace graft::train {

inline constexpr int64_t kMiB = 1 << 20;

// What is known of a run before its weights are read or sharded. Bytes and tokens are one rank's.
struct Workload {
  bool full = false;         // The base weights train.
  bool quantized = false;    // The blocks' weights will be NF4.
  bool pretraining = false;  // A refusal then suggests other options.
  bool keeps_best = false;
  bool reference_kernels = false;
  bool half_precision = false;  // On a CPU, this is set only if it is imitated by rounding.
  bool on_gpu = false;          // The plan is then for its memory.
  bool gpu_lacks_flash = false;
  ops::Backend::PreparedBytes prepared_bytes;  // Zeros if frozen weights must stay as they are stored.
  int threads = 1;
  int64_t tensor_ranks = 1;
  int64_t data_ranks = 1;
  bool shards_optimizer = false;  // The data-parallel ranks divide the optimiser's state.
  bool fully_sharded = false;     // They also divide the matrices and their gradients.
  int64_t batches_at_once = 1;
  int64_t longest_row = 0;
  int64_t longest_validation_row = 0;
  int64_t shared_prefix = 0;
  int64_t step_tokens = 0;    // The average over the steps.
  int64_t process_bytes = 0;  // The program, the data and the adapter.

  int64_t optimizer_ranks() const { return shards_optimizer || fully_sharded ? data_ranks : 1; }
  int64_t weight_ranks() const { return fully_sharded ? data_ranks : 1; }

  // A second model that only runs forward: a teacher, or full tuning's reference.
  const model::Decoder* frozen_decoder = nullptr;
  const model::Adapter* frozen_adapter = nullptr;
  bool frozen_is_quantized = false;
  bool keeps_starting_adapter = false;
  int64_t logit_buffers = 0;  // Each has model::kLogitRows whole rows.
  // The sequences that the model samples at once, and their lengths. Each prompt is counted once.
  int64_t sampled_sequences = 0;
  int64_t sampled_tokens = 0;
  int64_t longest_sampled = 0;
};

struct MemoryPlan {
  int64_t micro_batch_tokens = 0;
  int64_t recomputed_blocks = 0;
  bool prepares_weights = false;  // It changes no bit of the result.

  int64_t trained_parameters = 0;
  int64_t program_bytes = 0;  // This includes the data.
  int64_t frozen_bytes = 0;
  int64_t trained_bytes = 0;  // This includes their gradients and the optimiser's state.
  int64_t activation_bytes = 0;
  int64_t gathered_bytes = 0;  // The fully sharded matrices that are whole for a moment, and their gradients.
  int64_t cache_bytes = 0;     // The keys, values and states of rollouts.

  int64_t peak_bytes() const {
    return program_bytes + frozen_bytes + trained_bytes + activation_bytes + gathered_bytes + cache_bytes;
  }
};

// Choices that the user or a checkpoint has already made.
struct FixedChoices {
  std::optional<int64_t> micro_batch_tokens;
  std::optional<int64_t> recomputed_blocks;
  std::optional<int64_t> cache_bytes;
};

// Returns the fastest plan that fits, with the fewest tokens in a micro-batch that come within 3% of the best speed.
// If none fits, throws an InputError with the settings that would.
MemoryPlan plan_memory(const model::Decoder& decoder, const model::Adapter& adapter, const Workload& workload,
                       int64_t budget_bytes, const FixedChoices& fixed);

}  // namespace graft::train
