// The one training loop: steps, validation, early stopping and checkpoints.
#pragma once

#include "train/checkpoints.h"
#include "train/optim/loss_scaler.h"
#include "train/trainer.h"

namespace graft::train {

struct LoopSettings {
  int64_t steps = 0;
  // Returns the rate and the decay that follow this many steps, of which `updates` weren't skipped.
  std::function<kernels::AdamWStep(int64_t steps, int64_t updates)> update;
  std::optional<LossScaler> scaler;
  double clip = 0;
  int64_t eval_every = 0;  // 0 means only at the end.
  int64_t patience = 0;    // Stop after this many validations without a new best, and keep the best. 0 never stops.
  int64_t save_every = 0;  // 0 means every ten minutes.
  bool ends_with_checkpoint = true;
  bool validates_start = false;  // Also validate before step 1. The starting weights can then be the best.
  // If it isn't 0, the model samples its own rows, and this many steps train on each sample. Checkpoints come only
  // between samples, so the intervals above must be multiples of it.
  int64_t steps_per_rollout = 0;
  std::string headline;  // The metric, if any, that is shown beside the loss.
};

// Where the loop gets its rows, and where its results go.
struct LoopHooks {
  // The rows are a function of the step and the weights alone, so the step number is all the data state that a
  // checkpoint needs.
  std::function<StepRows(int64_t step)> rows;
  std::function<std::string(int64_t step)> name_rows;
  std::function<Evaluation(int64_t step)> validate;  // It may be empty.
  std::function<void(Json line)> record;
  // It may be empty. Every rank calls it, after the step's validation and before its checkpoint.
  std::function<void(const Trainer& trainer, int64_t step)> after_step;
  // Writes the trained parameters to `weights_file` in the folder, and whatever goes with them. Every rank calls it,
  // but only the first has a folder: the others only contribute their shards.
  std::function<void(const fs::path& folder)> write_result;
  std::string weights_file;
  SignalCheck signal;  // Returns the signal that this rank has received, or 0.
  Json run_state;      // This is stored in each checkpoint, under "run".
};

// Whether the run that saved this checkpoint had yet to validate its step.
bool awaits_validation(const Checkpoint& checkpoint);

// Writes tensors that all ranks compute together. A rank with an empty `folder` only joins in the computing.
void write_together(const fs::path& folder, const std::string& name, std::vector<formats::PlannedTensor> tensors);

// Every rank runs one, in step with the others.
class Loop {
 public:
  struct State {
    int64_t step = 0;
    int64_t updates = 0;  // Steps that weren't skipped.
    int64_t consumed_samples = 0;
    int64_t skipped_in_a_row = 0;  // Overflows don't count while the loss scale can still fall.
    double loss = 0;               // The loss of the last step that wasn't skipped.
    std::optional<double> eval_loss;
    std::optional<double> best_eval_loss;
    int64_t best_step = 0;
    int64_t evaluations_since_best = 0;
    std::optional<double> start_loss;       // Step 1's loss, which is that of the starting weights.
    std::optional<double> start_eval_loss;  // The validation loss before step 1.
    std::optional<double> eval_headline, start_eval_headline;
    bool validation_pending = false;  // A signal came before this step's validation was finished.
  };

  Loop(Trainer& trainer, const Checkpoints& checkpoints, const LoopSettings& settings, LoopHooks hooks);

  void restore(const Checkpoint& checkpoint);
  // Returns the signal that any rank was stopped by, after a checkpoint if a step has been taken. With 0, the
  // parameters are the run's result.
  int run();
  const State& state() const { return state_; }

 private:
  bool finished() const;
  int take_steps();
  std::string take_step();
  void prepare_next();
  int validate();
  int finish_step();
  void take_best_weights();
  void save();
  std::vector<std::pair<std::string, Tensor>> optimizer_buffers() const;

  Trainer& trainer_;
  const Checkpoints& checkpoints_;
  LoopSettings settings_;
  LoopHooks hooks_;
  State state_;
  int64_t saved_step_ = 0;
  std::optional<Step> next_;
  Tensor best_weights_;  // These are kept only with a patience.
};

}  // namespace graft::train
