// The curves of a run that `graft report` and TensorBoard show.
#pragma once

#include <optional>

#include "base/json.h"

namespace graft::report {

struct Curve {
  std::string title;
  // The TensorBoard tag. It is that of transformers' Trainer where there is one, so that both tools' runs share a
  // chart.
  std::string tag;
  std::string key;      // The value's key in metrics.jsonl.
  std::string divisor;  // The key of a number by which the value is divided, if any.

  // Returns nothing if this line of metrics.jsonl has no value for the curve. The value may be NaN or infinite.
  std::optional<double> value_in(const Json& line) const;
};

inline constexpr const char* kLoss = "loss";
inline constexpr const char* kValidationLoss = "eval_loss";
inline constexpr const char* kValidationPrefix = "eval_";

// The keys of a line that count the work, and aren't drawn by themselves.
inline constexpr std::string_view kBookkeeping[] = {
    "step",       "tokens",    "trained_tokens",    "seconds",         "skipped",
    "loss_scale", "num_zeros", "peak_memory_bytes", "consumed_samples"};

// The curves that any run may have.
std::vector<Curve> common_curves();
// Those, and one for each of an objective's own metrics in this line. Their keys hold nothing that markup must escape.
std::vector<Curve> curves_for(const Json& line);

}  // namespace graft::report
