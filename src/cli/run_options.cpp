#include "cli/run_options.h"

namespace graft::cli {
namespace {

// The shortest decimal that is this float: 0.1, not 0.10000000149.
double as_written(float value) { return std::stod(fmt::format("{}", value)); }

}  // namespace

void RunOptions::declare_of_run(Options& options) {
  // clang-format off
  options.insert(options.end(), {
      {.name = "output", .target = &output, .help = "The run's folder", .placeholder = "DIR", .affects_result = false},
      {.name = "hidden-dropout", .target = &hidden_dropout,
       .help = "On the embeddings and on each half block's output (default: the model's)", .placeholder = "P",
       .below = 0.999},
      {.name = "attention-dropout", .target = &attention_dropout,
       .help = "On the attention weights (default: the model's)", .placeholder = "P", .below = 0.999},
      {.name = "clip-grad", .target = &clip_grad, .help = "The largest gradient norm; 0 turns clipping off",
       .placeholder = "X"},
      {.name = "save-every", .target = &save_every, .help = "Steps between checkpoints (default: ten minutes)",
       .placeholder = "N", .least = 1, .affects_result = false},
      {.name = "keep", .target = &keep, .help = "Checkpoints to keep", .placeholder = "N", .least = 1,
       .affects_result = false},

      {.name = "nproc", .target = &nproc, .help = "Start this many ranks on this machine", .placeholder = "N",
       .least = 1, .below = 1025, .affects_result = false},
      {.name = "tensor-parallel-size", .target = &tensor_parallel_size,
       .help = "Ranks that share one copy of the model; the rest is data parallel", .placeholder = "T", .least = 1,
       .below = 1 << 16, .affects_result = false},
      {.name = "overlap", .target = &overlap, .help = "How to keep computing during tensor-parallel sums",
       .choices = {"none", "batch", "weight", "hybrid"}, .affects_result = false},
      {.name = "use-distributed-optimizer", .target = &use_distributed_optimizer,
       .help = "Share the optimiser's state out between the data-parallel ranks", .affects_result = false},

      {.name = "max-memory", .target = &max_memory,
       .help = "Each rank's budget, such as 2.5GiB (default: its share of the machine's memory, or its GPU's)",
       .placeholder = "SIZE", .affects_result = false},
      {.name = "recompute-blocks", .target = &recompute_blocks,
       .help = "Blocks whose activations are recomputed, in place of the plan's choice", .placeholder = "N",
       .affects_result = false}});
  // clang-format on
  compute.declare(options);
}

void RunOptions::declare_of_start(Options& options) {
  options.insert(
      options.end(),
      {{.name = "resume", .target = &resume, .help = "Continue from the newest whole checkpoint in --output, or start"},
       {.name = "dry-run", .target = &dry_run, .help = "Check everything, print the plan and stop"},
       {.name = "json", .target = &json, .help = "Print the result, or the plan, as JSON"}});
}

// A run.yaml has the precision that `auto` chose, and int16 is only for the CPU's fused kernels.
std::vector<Precedence> RunOptions::precedences() {
  return {{"device=cuda", {"precision=int16", "precision=int16-int8"}},
          {"kernels=reference", {"precision=int16", "precision=int16-int8"}}};
}

void RunOptions::check() const {
  if (output.empty() && (!dry_run || resume)) throw InputError("--output is required: the folder for the run's files");
}

void RunOptions::resolve_dropout(model::DropoutRates& rates) {
  if (!hidden_dropout) recorded_instead["hidden-dropout"] = nullptr;
  if (!attention_dropout) recorded_instead["attention-dropout"] = nullptr;
  if (hidden_dropout) rates.embedding = rates.hidden = static_cast<float>(*hidden_dropout);
  if (attention_dropout) rates.attention = static_cast<float>(*attention_dropout);
  if (rates.embedding == rates.hidden) hidden_dropout = as_written(rates.hidden);  // One number can't record two.
  attention_dropout = as_written(rates.attention);
}

model::Overlap RunOptions::overlap_kinds() const {
  if (tensor_parallel_size == 1) return {};  // There are no sums to hide.
  return {overlap == "batch" || overlap == "hybrid", overlap == "weight" || overlap == "hybrid"};
}

}  // namespace graft::cli
