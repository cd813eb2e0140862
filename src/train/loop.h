// The one training loop: steps, validation, early stopping and checkpoints.
#pragma once

#include "train/checkpoints.h"
#include "train/loss_scaler.h"
#include "train/trainer.h"

namespace graft::train {

struct LoopSettings {
  int64_t steps = 0;
  // The rate and the decay that follow this many steps, of which `updates` weren't skipped.
  std::function<kernels::AdamWStep(int64_t steps, int64_t updates)> update;
  std::optional<LossScaler> scaler;
  double clip = 0;
  int64_t eval_every = 0;  // 0: only at the end.
  int64_t patience = 0;    // Stop after this many validations without a new best, and keep the best. 0: don't.
  int64_t save_every = 0;  // 0: every ten minutes.
  bool ends_with_checkpoint = true;
  bool validates_start = false;  // Also validate before step 1. The starting weights can then be the best.
};

// What the loop is handed.
struct LoopHooks {
  // A function of the step alone, so that the step is all the data state that a checkpoint needs.
  std::function<StepRows(int64_t step)> rows;
  std::function<std::string(int64_t step)> name_rows;
  std::function<Examples(int64_t step)> validation;  // Empty for none.
  std::function<void(Json line)> record;
  // Empty for nothing. Every rank calls it, after the step's validation and before its checkpoint.
  std::function<void(const Trainer& trainer, int64_t step)> after_step;
  // Writes the trained parameters to `weights_file` in the folder, and whatever goes with them. Every rank calls it,
  // but only the first has a folder: the others hand in their shards.
  std::function<void(const fs::path& folder)> write_result;
  std::string weights_file;
  SignalCheck signal;  // That this rank has received, or 0.
  Json run_state;      // Stored in each checkpoint, under "run".
};

// Whether the run that saved this checkpoint had yet to validate its step.
bool awaits_validation(const Checkpoint& checkpoint);

// With an empty folder, only takes this rank's part in computing the tensors.
void write_together(const fs::path& folder, const std::string& name, std::vector<formats::PlannedTensor> tensors);

// Every rank runs one, in step with the others.
class Loop {
 public:
  struct State {
    int64_t step = 0;
    int64_t updates = 0;  // Steps that weren't skipped.
    int64_t consumed_samples = 0;
    int64_t skipped_in_a_row = 0;  // Not counting overflows that the loss scale can still answer.
    double loss = 0;               // Of the last step that wasn't skipped.
    std::optional<double> eval_loss;
    std::optional<double> best_eval_loss;
    int64_t best_step = 0;
    int64_t evaluations_since_best = 0;
    std::optional<double> start_loss;       // Step 1's loss, which is that of the starting weights.
    std::optional<double> start_eval_loss;  // The validation loss before step 1.
    bool validation_pending = false;        // A signal came before this step's validation was finished.
  };

  Loop(Trainer& trainer, const Checkpoints& checkpoints, const LoopSettings& settings, LoopHooks hooks);

  void restore(const Checkpoint& checkpoint);
  // Returns the signal that any rank was stopped by, after a checkpoint if a step has been taken. With 0, the
  // parameters are the run's result.
  int run();
  const State& state() const { return state_; }

 private:
  bool finished() const;
  std::string take_step();
  void prepare_next();
  int validate();
  int finish_step();
  void take_best_weights();
  void save() const;
  std::vector<std::pair<std::string, Tensor>> optimizer_buffers() const;

  Trainer& trainer_;
  const Checkpoints& checkpoints_;
  LoopSettings settings_;
  LoopHooks hooks_;
  State state_;
  std::optional<PreparedStep> next_;
  Tensor best_weights_;  // Only with patience.
};

}  // namespace graft::train
