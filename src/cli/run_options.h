// The options that `train` and `pretrain` share.
#pragma once

#include "cli/compute.h"
#include "model/schedule.h"

namespace graft::cli {

// Those whose default depends on the model or the data start unset, and are resolved in place, so that a checkpoint
// records what was used.
struct RunOptions {
  std::string output;
  std::optional<double> hidden_dropout, attention_dropout;
  double clip_grad = 1;
  std::optional<int64_t> save_every;
  int64_t keep = 2;

  std::optional<int64_t> nproc;
  int64_t tensor_parallel_size = 1;
  std::string overlap = "none";
  bool use_distributed_optimizer = false;

  std::string max_memory;
  std::optional<int64_t> recompute_blocks;
  Compute compute;

  // These belong to one start of the program, not to the run.
  bool resume = false;
  bool dry_run = false;
  bool json = false;

  // No flags: these are for a front end with other conventions.
  bool decays_all = false;  // Biases and norm gains too.
  // `output` holds only what resuming needs. A new run replaces it, and the result is for a hook to save.
  bool state_only = false;

  // What run.yaml says in place of resolved values, by option name. A value that follows from another option stays
  // null there, so that it follows again when the file is used with another model or length.
  Json recorded_instead = Json::object();

  static std::vector<Precedence> precedences();
  void declare_of_run(Options& options);
  void declare_of_start(Options& options);
  void check() const;
  void resolve_dropout(model::DropoutRates& rates);
  model::Overlap overlap_kinds() const;
};

}  // namespace graft::cli
