#pragma once

#include "model/schedule.h"
#include "train/memory_plan.h"
#include "train/optimizer.h"

namespace graft::train {

struct StepReport {
  double loss = 0;           // The mean over the step's trained tokens, plus any auxiliary loss.
  double gradient_norm = 0;  // Before clipping.
  int64_t tokens = 0;
  int64_t trained_tokens = 0;
  bool applied = false;  // A step whose loss or gradient isn't finite changes nothing.
};

struct Evaluation {
  double loss = 0;  // The mean over trained tokens.
  int64_t trained_tokens = 0;
};

// With dropout off.
Evaluation evaluate(const model::Schedule& schedule, std::span<const data::Example> examples,
                    int64_t micro_batch_tokens);

// Takes optimiser steps. A step sums the loss over its micro-batches and divides once, by all its trained tokens, so
// the cut into micro-batches changes nothing but rounding.
class Trainer {
 public:
  Trainer(model::Decoder& decoder, std::vector<model::Parameter> parameters, const ops::Backend& backend,
          const parallel::Group& group, const MemoryPlan& plan);

  // `update` has the rate, the decay and the number of this update. A `clip` of 0 turns clipping off.
  StepReport step(std::vector<model::Row> rows, kernels::AdamWStep update, double clip);
  Evaluation evaluate(std::span<const data::Example> examples) const {
    return train::evaluate(schedule_, examples, micro_batch_tokens_);
  }

  const AdamW& optimizer() const { return optimizer_; }
  void weights_changed() { decoder_.refresh(schedule_.backend); }

 private:
  model::Decoder& decoder_;
  model::Schedule schedule_;
  int64_t micro_batch_tokens_;
  AdamW optimizer_;
};

}  // namespace graft::train
