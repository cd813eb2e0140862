#pragma once

#include "cli/adapter_options.h"
#include "cli/compute.h"
#include "cli/data_options.h"
#include "cli/model_text.h"
#include "train/loop.h"

namespace graft::cli {

// `graft train`'s options. Those whose default depends on the model or the data start unset, and are resolved in
// place, so that run.yaml records what was used.
struct TrainOptions {
  std::string model, output, method, export_target;
  DataOptions input;
  TextOptions text;
  std::optional<int64_t> embedding_multiple;
  AdapterOptions adapter;
  std::optional<double> hidden_dropout, attention_dropout;

  int64_t batch_size = 8;
  int64_t epochs = 1;
  std::optional<int64_t> max_steps;
  int64_t seed = 0;
  bool no_shuffle = false;

  double lr = 2e-4;
  std::string schedule = "cosine";
  std::optional<int64_t> warmup_steps, decay_steps;
  double weight_decay = 0;
  double clip_grad = 1;

  std::vector<std::string> eval_data;
  std::optional<double> eval_split;
  std::optional<int64_t> eval_every, patience, save_every;
  int64_t keep = 2;

  std::string max_memory;
  std::optional<int64_t> micro_batch_tokens, recompute_blocks;
  Compute compute;

  // These belong to one start of the program, not to the run.
  bool resume = false;
  bool dry_run = false;
  bool json = false;

  Options of_run();
  Options all();

  bool full() const { return method == "full"; }
  bool quantized() const { return method == "qlora" || method == "qdora"; }

  // Throws an InputError for options that contradict each other.
  void check();
  void resolve_dropout(model::DropoutRates& rates);
  train::LoopSettings resolve_loop(int64_t steps_per_epoch);
};

}  // namespace graft::cli
