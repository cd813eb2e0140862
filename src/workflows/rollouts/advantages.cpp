#include "workflows/rollouts/advantages.h"

#include <cmath>

namespace graft::workflows {

// Welford's method gives equal values a mean that is exactly theirs, so that their advantages are exactly 0.
Spread::Spread(std::span<const std::optional<double>> values) {
  double squares = 0;
  for (const std::optional<double>& value : values) {
    if (!value) continue;
    const double from_old_mean = *value - mean;
    mean += from_old_mean / ++count;
    squares += from_old_mean * (*value - mean);
  }
  deviation = count > 1 ? std::sqrt(squares / (count - 1)) : 0;
}

std::vector<double> advantages_of(const OptionalValues& rewards, size_t group_size, RewardScale scale) {
  constexpr double kLeastDeviation = 1e-4;
  const Spread batch(rewards);
  std::vector<double> advantages;
  advantages.reserve(rewards.size());
  for (size_t first = 0; first < rewards.size(); first += group_size) {
    const auto own = std::span(rewards).subspan(first, group_size);
    const Spread group(own);
    const double divisor =
        scale == RewardScale::kNone ? 1 : (scale == RewardScale::kGroup ? group : batch).deviation + kLeastDeviation;
    for (const std::optional<double>& reward : own) advantages.push_back(reward ? (*reward - group.mean) / divisor : 0);
  }
  return advantages;
}

}  // namespace graft::workflows
