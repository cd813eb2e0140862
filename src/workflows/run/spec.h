// The part of a spec that all training runs share.
#pragma once

#include "workflows/inputs/compute.h"

namespace graft::workflows {

// The phrases in a run's messages that depend on the front end. The defaults are those of `graft`.
struct Wording {
  std::optional<std::string> result_folder;   // Where the user finds the result, if not in the run's folder.
  std::optional<std::string> saved_settings;  // Completes "Resume with ...", if run.yaml isn't the way.
  std::optional<std::string> new_run_advice;  // How to start a new run from the weights of one that can't resume.
};

// An option whose default depends on the model or the data starts unset. Planning resolves it in its own copy of the
// spec, so that run.yaml and the checkpoints record what was used.
struct RunSpec {
  std::string output;
  std::optional<double> hidden_dropout, attention_dropout;
  double clip_grad = 1;
  std::optional<int64_t> save_every;
  int64_t keep = 2;
  std::vector<std::string> report_to;

  std::optional<int64_t> nproc;
  int64_t tensor_parallel_size = 1;
  std::string overlap = "none";
  bool use_distributed_optimizer = false;
  bool fully_sharded = false;

  std::string max_memory;
  std::optional<int64_t> recompute_blocks;
  Compute compute;

  // These two options apply to one invocation only, so run.yaml doesn't record them.
  bool resume = false;
  bool dry_run = false;

  // No option sets the rest. They are for a front end with other conventions than Graft's own.
  bool decays_all = false;  // Weight decay also applies to biases and norm gains.
  // `output` holds only what resuming needs. A new run replaces it, and an observer saves the result elsewhere.
  bool state_only = false;
  Wording wording;

  // What run.yaml says in place of resolved values, by option name. A value that was derived from another option stays
  // null there, so that it is derived again when the file is used with another model or length.
  Json recorded_instead = Json::object();

  void declare_recorded(Options& options);  // Adds the options that run.yaml records.
  void declare_start(Options& options);     // Adds the options that apply to one invocation only.
  static std::vector<Precedence> precedences();

  // Throws an InputError if there is no output folder, or if the memory budget is not a size.
  void check() const;
  std::optional<int64_t> memory_budget() const;  // In bytes.
};

}  // namespace graft::workflows
