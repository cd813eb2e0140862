// The one training loop: steps, validation, early stopping and checkpoints.
#pragma once

#include "train/checkpoints.h"
#include "train/learning_rate.h"
#include "train/trainer.h"

namespace graft::train {

struct LoopSettings {
  LearningRate learning_rate;  // Its `steps` is the length of the run.
  double weight_decay = 0;
  double clip = 0;
  int64_t eval_every = 0;  // 0: only at the end.
  int64_t patience = 0;    // Stop after this many validations without a new best, and keep the best. 0: don't.
  int64_t save_every = 0;  // 0: every ten minutes.
};

// What the loop is handed.
struct LoopHooks {
  // A function of the step alone, so that the step is all the data state that a checkpoint needs.
  std::function<std::vector<model::Row>(int64_t step)> rows;
  std::function<std::string(int64_t step)> name_rows;
  std::span<const data::Example> validation;
  std::function<void(const Json& line)> record;
  // Writes the trained parameters to `weights_file` in the folder, and whatever goes with them.
  std::function<void(const fs::path& folder)> write_result;
  std::string weights_file;
  std::function<bool()> interrupted;
  Json run_state;  // Stored in each checkpoint, under "run".
};

class Loop {
 public:
  struct State {
    int64_t step = 0;
    int64_t updates = 0;  // Steps that weren't skipped.
    int64_t skipped_in_a_row = 0;
    double loss = 0;  // Of the last step that wasn't skipped.
    std::optional<double> eval_loss;
    std::optional<double> best_eval_loss;
    int64_t best_step = 0;
    int64_t evaluations_since_best = 0;
  };

  Loop(Trainer& trainer, const Checkpoints& checkpoints, const LoopSettings& settings, LoopHooks hooks);

  void restore(const Checkpoint& checkpoint);
  // Always ends with a checkpoint. Returns false if it was interrupted; if not, the parameters are the run's result.
  bool run();
  const State& state() const { return state_; }

 private:
  bool finished() const;
  std::string take_step();
  void validate();
  void save() const;
  formats::NamedTensors optimizer_tensors() const;

  Trainer& trainer_;
  const Checkpoints& checkpoints_;
  LoopSettings settings_;
  LoopHooks hooks_;
  State state_;
  Tensor best_weights_;  // Only with patience.
};

}  // namespace graft::train
