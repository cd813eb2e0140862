// Supervised fine-tuning and pretraining: the mean cross-entropy of the step's trained tokens.
#pragma once

#include "train/objectives/objective.h"

namespace graft::train {

class Supervised final : public Objective {
 public:
  StepLoss begin_step(const Step& step, const model::Schedule& /*schedule*/) const override {
    return {.divisor = static_cast<double>(step.trained_tokens())};
  }
};

}  // namespace graft::train
