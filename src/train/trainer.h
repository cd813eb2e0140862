#pragma once

#include "model/schedule.h"
#include "train/optimizer.h"

namespace graft::train {

struct StepReport {
  double loss = 0;               // The mean over the step's trained tokens, plus any auxiliary loss.
  double gradient_norm = 0;      // Before clipping.
  std::optional<int64_t> zeros;  // In the gradient.
  int64_t tokens = 0;
  int64_t trained_tokens = 0;
  bool applied = false;  // A step whose loss or gradient isn't finite changes nothing.
};

struct Evaluation {
  double loss = 0;  // The mean over trained tokens.
  int64_t trained_tokens = 0;
};

// With dropout off. The ranks of `data` share the examples out.
Evaluation evaluate(const model::Schedule& schedule, std::span<const data::Example> examples,
                    const model::Packing& packing, const parallel::Group& data = {});

struct TrainerSettings {
  int64_t micro_batch_tokens = 0;
  int64_t recomputed_blocks = 0;
  model::Overlap overlap;
  bool shards_optimizer = false;
  bool counts_zeros = false;
  model::Documents documents;
  bool rows_end_in_target = false;
};

// Takes optimiser steps. A step sums the loss over its micro-batches and ranks and divides once, by all its trained
// tokens, so neither the cut nor the layout changes anything but rounding. All ranks make the same calls.
class Trainer {
 public:
  // `decoder` is this rank's shard.
  Trainer(model::Decoder& decoder, std::vector<model::Parameter> parameters, const ops::Backend& backend,
          parallel::Groups groups, const TrainerSettings& settings);

  // `rows` are the whole step's, and `update` has its rate, decay and number. A `clip` of 0 turns clipping off.
  // With a `loss_scale`, the backward pass starts from that times the mean loss, as fp16 needs.
  StepReport step(std::vector<model::Row> rows, kernels::AdamWStep update, double clip,
                  std::optional<double> loss_scale = {});
  Evaluation evaluate(std::span<const data::Example> examples) const {
    return train::evaluate(schedule_, examples, packing(/*training=*/false), groups_.data);
  }

  const FlatParameters& parameters() const { return parameters_; }
  const AdamW& optimizer() const { return optimizer_; }
  parallel::Groups groups() const { return groups_; }
  void set_overlap(model::Overlap overlap) { schedule_.overlap = overlap; }
  void weights_changed() { decoder_.refresh(schedule_.backend, groups_.tensor); }

 private:
  model::Packing packing(bool training) const;
  double balance(std::vector<model::Batch>& batches, model::Routing& routing, double gradient_scale) const;
  Tensor accumulate(std::span<const model::Batch> batches, double loss_scale);

  model::Decoder& decoder_;
  parallel::Groups groups_;
  TrainerSettings settings_;
  model::Schedule schedule_;
  FlatParameters parameters_;
  AdamW optimizer_;
};

}  // namespace graft::train
