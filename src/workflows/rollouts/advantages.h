// From rewards to GRPO's advantages.
#pragma once

#include <optional>
#include <span>
#include <vector>

namespace graft::workflows {

using OptionalValues = std::vector<std::optional<double>>;

// The mean and the sample standard deviation of the values that are there. Each is 0 if there are too few.
struct Spread {
  explicit Spread(std::span<const std::optional<double>> values);

  int count = 0;
  double mean = 0, deviation = 0;
};

enum class RewardScale { kGroup, kBatch, kNone };

// Each advantage is (reward - its group's mean) / (a standard deviation + 1e-4). A completion without a reward counts
// in neither, and gets 0. So does every completion of a group whose rewards are equal.
std::vector<double> advantages_of(const OptionalValues& rewards, size_t group_size, RewardScale scale);

}  // namespace graft::workflows
