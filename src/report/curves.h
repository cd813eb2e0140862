// The curves of a run that `graft report` and TensorBoard show.
#pragma once

#include <optional>

#include "base/json.h"

namespace graft::report {

struct Curve {
  const char* title;
  // The TensorBoard tag. It is that of transformers' Trainer where there is one, so that both tools' runs share a
  // chart.
  const char* tag;
  const char* key;                // The value's key in metrics.jsonl.
  const char* divisor = nullptr;  // The key of a number by which the value is divided, if any.

  // Returns nothing if this line of metrics.jsonl has no value for the curve. The value may be NaN or infinite.
  std::optional<double> value_in(const Json& line) const;
};

inline constexpr Curve kLoss{"Loss", "train/loss", "loss"};
inline constexpr Curve kValidationLoss{"Validation loss", "eval/loss", "eval_loss"};
inline constexpr Curve kCurves[] = {kLoss,
                                    kValidationLoss,
                                    {"Test loss", "test/loss", "test_loss"},
                                    {"Learning rate", "train/learning_rate", "lr"},
                                    {"Gradient norm", "train/grad_norm", "grad_norm"},
                                    {"Tokens a second", "train/tokens_per_second", "tokens", "seconds"}};

}  // namespace graft::report
