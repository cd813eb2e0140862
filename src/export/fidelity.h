// Whether an export computes what the run computed.
#pragma once

#include "data/example.h"
#include "export/replica.h"

namespace graft::exporting {

// Mean losses over the trained tokens of the same rows.
struct Losses {
  int64_t rows = 0;
  int64_t trained_tokens = 0;
  std::optional<double> base;  // Empty without an adapter.
  double run = 0;
  double exported = 0;

  // Empty if the adapter gained too little on these rows to judge the export by.
  std::optional<double> gain() const;
  bool keeps_gain() const;  // Call it only if gain() has a value.
};

// How far the export's logits are from the run's, on a text that the run generated.
struct Drift {
  int64_t tokens = 0;
  int64_t changed_tokens = 0;  // The positions at which the export has another likeliest token.
  double largest = 0;          // The largest change in any logit.
  double mean = 0;
  // The mean KL divergences from the run's predictions. A divergence is how much higher a model's expected loss is than
  // the run's on such text, so the base's divergence measures the adapter's gain.
  double divergence = 0;
  std::optional<double> base_divergence;  // Empty without an adapter.

  bool keeps_gain() const;
};

// Runs the source, its base and the export in fp32, one weight at a time, so that none of them becomes resident.
class Comparison {
 public:
  // `poll` is called between products, and may throw to stop the work.
  Comparison(const Source& source, Replica exported, std::function<void()> poll);

  // All of the rows go in one batch.
  Losses losses(const std::vector<data::Example>& rows) const;
  Drift drift(const std::vector<int32_t>& prompt) const;

 private:
  Replica run_, exported_;
  std::optional<Replica> base_;
  std::function<void()> poll_;
};

}  // namespace graft::exporting
