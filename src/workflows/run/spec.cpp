#include "workflows/run/spec.h"

#include "base/error.h"
#include "base/spelling.h"
#include "tracking/tracker.h"

namespace graft::workflows {

void RunSpec::declare_recorded(Options& options) {
  // clang-format off
  options.insert(options.end(), {
      {.name = "output", .target = &output, .help = "The run's folder", .placeholder = "DIR", .affects_result = false},
      {.name = "hidden-dropout", .target = &hidden_dropout,
       .help = "Dropout on the embeddings and on the outputs of attention and the MLP (default: the model's)",
       .placeholder = "P", .below = 0.999},
      {.name = "attention-dropout", .target = &attention_dropout,
       .help = "Dropout on the attention weights (default: the model's)", .placeholder = "P", .below = 0.999},
      {.name = "clip-grad", .target = &clip_grad, .help = "The largest gradient norm; 0 turns clipping off",
       .placeholder = "X"},
      {.name = "save-every", .target = &save_every, .help = "Steps between checkpoints (default: ten minutes)",
       .placeholder = "N", .least = 1, .affects_result = false},
      {.name = "keep", .target = &keep, .help = "Checkpoints to keep", .placeholder = "N", .least = 1,
       .affects_result = false},
      {.name = "report-to", .target = &report_to,
       .help = "Also send the settings and curves to these trackers, which their usual variables set up",
       .choices = tracking::tracker_names(), .affects_result = false},

      {.name = "nproc", .target = &nproc, .help = "Start this many ranks on this machine", .placeholder = "N",
       .least = 1, .below = 1025, .affects_result = false},
      {.name = "tensor-parallel-size", .target = &tensor_parallel_size,
       .help = "The ranks that one copy of the model is sharded over; the copies are data parallel",
       .placeholder = "T", .least = 1, .below = 1 << 16, .affects_result = false},
      {.name = "overlap", .target = &overlap, .help = "How to keep computing during tensor-parallel all-reduces",
       .choices = {"none", "batch", "weight", "hybrid"}, .affects_result = false},
      {.name = "use-distributed-optimizer", .target = &use_distributed_optimizer,
       .help = "Shard the optimiser's state over the data-parallel ranks", .affects_result = false},
      {.name = "fully-sharded", .target = &fully_sharded,
       .help = "Shard the weights, their gradients and the optimiser's state over the data-parallel ranks",
       .affects_result = false},

      {.name = "max-memory", .target = &max_memory,
       .help = "Each rank's budget, such as 2.5GiB (default: its share of the machine's memory, or its GPU's)",
       .placeholder = "SIZE", .affects_result = false},
      {.name = "recompute-blocks", .target = &recompute_blocks,
       .help = "Blocks whose activations are recomputed, in place of the plan's choice", .placeholder = "N",
       .affects_result = false}});
  // clang-format on
  compute.declare(options);
}

void RunSpec::declare_start(Options& options) {
  options.insert(options.end(),
                 {{.name = "resume",
                   .target = &resume,
                   .help = fmt::format("Continue from the newest whole checkpoint in {}, or start", spell("output"))},
                  {.name = "dry-run", .target = &dry_run, .help = "Check everything, print the plan and stop"}});
}

// A run.yaml records the precision that `auto` chose, but the integer ones need the CPU's fused kernels.
std::vector<Precedence> RunSpec::precedences() {
  std::vector<std::string> cancelled;
  for (const PrecisionTraits& precision : kPrecisions) {
    if (precision.auto_may_choose && precision.is_integer())
      cancelled.push_back(fmt::format("precision={}", precision.name));
  }
  return {{"device=cuda", cancelled}, {"kernels=reference", cancelled}};
}

void RunSpec::check() const {
  if (output.empty() && (!dry_run || resume))
    throw InputError("{} is required: the folder for the run's files", spell("output"));
  memory_budget();
}

std::optional<int64_t> RunSpec::memory_budget() const {
  if (max_memory.empty()) return std::nullopt;
  const int64_t bytes = parse_size(max_memory, spell("max-memory"));
  return bytes > 0 ? std::optional(bytes) : std::nullopt;
}

}  // namespace graft::workflows
