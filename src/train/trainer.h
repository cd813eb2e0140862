// Takes optimiser steps.
#pragma once

#include "train/evaluation.h"
#include "train/optim/optimizer.h"

namespace graft::train {

struct StepReport {
  double loss = 0;               // The objective's, plus any auxiliary loss.
  double gradient_norm = 0;      // Before clipping.
  std::optional<int64_t> zeros;  // The number of zeros in the gradient.
  int64_t tokens = 0;
  int64_t trained_tokens = 0;
  bool applied = false;  // A step whose loss or gradient isn't finite changes nothing.
  Metrics metrics;       // The objective's own.
};

// A step that the device may still be working on.
struct QueuedStep {
  int64_t tokens = 0;
  int64_t trained_tokens = 0;
  std::vector<std::string> metric_names;
  Metrics known_metrics;  // Those that didn't need the device.
  Tensor figures;         // Doubles: the loss, the metrics, the gradient's norm, and perhaps its number of zeros.

  StepReport report() const;  // This waits for the device.
};

struct TrainerSettings {
  int64_t micro_batch_tokens = 0;
  int64_t recomputed_blocks = 0;
  model::Overlap overlap;
  bool shards_optimizer = false;
  bool counts_zeros = false;
  model::Documents documents;
  bool rows_end_in_target = false;
  std::shared_ptr<const Objective> objective = std::make_shared<Supervised>();
};

// All ranks make the same calls.
class Trainer {
 public:
  // `decoder` and `adapter` are this rank's shards, as make_ready leaves them. `parameters` point into the adapter, or
  // in full fine-tuning into the decoder.
  Trainer(const model::Decoder& decoder, model::Adapter& adapter, std::vector<model::Parameter> parameters,
          const ops::Backend& backend, parallel::Groups groups, TrainerSettings settings);

  Step prepare(StepRows rows) const;
  // Never waits for the device. `update` has the step's rate, decay and number. A `clip` of 0 turns clipping off. With
  // a `loss_scale`, the backward pass starts from that times the step's loss, as fp16 needs.
  QueuedStep queue(const Step& step, const kernels::AdamWStep& update, double clip,
                   std::optional<double> loss_scale = {});
  StepReport step(const std::vector<model::Row>& rows, const kernels::AdamWStep& update, double clip) {
    return queue(prepare(rows), update, clip).report();
  }
  // Stops early on every rank once `own_signal` returns a signal on any of them.
  Evaluation evaluate(const Examples& examples, const SignalCheck& own_signal = {}) const;
  // Returns the signal that any rank has received, or 0.
  int agree_on_signal(int own_signal) const;

  const model::Decoder& decoder() const { return decoder_; }
  const model::Adapter& adapter() const { return adapter_; }
  const ops::Backend& backend() const { return backend_; }
  const FlatParameters& parameters() const { return parameters_; }
  const AdamW& optimizer() const { return optimizer_; }
  parallel::Groups groups() const { return groups_; }
  void set_overlap(model::Overlap overlap) { settings_.overlap = overlap; }
  // Call this after changing the parameters from outside.
  void weights_changed();

 private:
  model::Schedule schedule() const {
    return {decoder_, backend_, groups_.tensor, settings_.recomputed_blocks, settings_.overlap};
  }
  model::Packing packing(bool training) const;
  void accumulate_gradients(const Step& step, const StepSums& sums, model::Routing* routing, double loss_scale);

  const model::Decoder& decoder_;
  model::Adapter& adapter_;
  const ops::Backend& backend_;
  parallel::Groups groups_;
  TrainerSettings settings_;
  FlatParameters parameters_;
  AdamW optimizer_;
};

}  // namespace graft::train
