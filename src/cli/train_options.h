#pragma once

#include "cli/adapter_options.h"

#include "cli/data_options.h"
#include "cli/model_text.h"
#include "cli/run_options.h"
#include "train/loop.h"

namespace graft::cli {

// `graft train`'s options.
struct TrainOptions : RunOptions {
  std::string model, method, export_target;
  DataOptions input;
  TextOptions text;
  std::optional<int64_t> embedding_multiple;
  AdapterOptions adapter;
  bool allow_different_base = false;

  int64_t batch_size = 8;
  std::optional<int64_t> epochs, max_steps;
  int64_t seed = 0;
  bool no_shuffle = false;

  double lr = 2e-4;
  std::string schedule = "cosine";
  std::optional<int64_t> warmup_steps, decay_steps;
  std::optional<int64_t> inherited_warmup_steps, inherited_decay_steps;  // Those of the run that is being resumed.
  double weight_decay = 0;

  std::vector<std::string> eval_data;
  std::optional<double> eval_split;
  std::optional<int64_t> eval_every, patience, micro_batch_tokens;

  Options of_run();
  Options all();
  static std::vector<Precedence> precedences();

  bool full() const { return method == "full"; }
  bool quantized() const { return method == "qlora" || method == "qdora"; }

  // Throws an InputError for options that contradict each other.
  void check();
  // Gives the options that the user left open, and that were worked out for an earlier start, the same values.
  void inherit(const Json& settings);
  // If neither --epochs nor --max-steps is given, chooses the length, and returns a few words on why; otherwise "".
  // `earlier_steps` is the length of the run that is being resumed.
  std::string choose_length(int64_t steps_per_epoch, int64_t trained_tokens, std::optional<int64_t> earlier_steps);
  train::LoopSettings resolve_loop(int64_t steps_per_epoch);
};

}  // namespace graft::cli
