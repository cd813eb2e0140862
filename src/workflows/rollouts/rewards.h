// Rewards: what GRPO makes of each completion.
#pragma once

#include <chrono>
#include <functional>

#include "base/error.h"
#include "data/reward_inputs.h"

namespace graft::workflows {

// A step's completions. Each row's are consecutive, and all rows have equally many.
struct RewardQuery {
  std::vector<data::RewardInputs> rows;
  std::vector<std::string> texts;  // Without special tokens.
  std::vector<std::vector<int32_t>> ids;
  int64_t steps_done = 0, steps = 0;
  std::chrono::steady_clock::time_point deadline;

  size_t row_of(size_t completion) const { return completion / (texts.size() / rows.size()); }
};

struct RewardValues {
  std::vector<std::optional<double>> values;  // One for each completion. It is empty where the reward doesn't apply.
  std::vector<std::pair<std::string, double>> metrics;
  Json extra_columns = Json::object();  // Each has a value for each completion, to show beside it.
};

// A reward gave no values.
class RewardFailure : public Error {
 public:
  RewardFailure(const std::string& cause, std::optional<size_t> row) : Error("{}", cause), row(row) {}

  std::optional<size_t> row;  // The query's row that caused it, if that is known.
};

struct Reward {
  std::string name;  // It names the reward's metrics.
  std::function<RewardValues(const RewardQuery& query)> score;
  // If the reward compares completions with a row's own answer, this says whether the row has one that it can use.
  std::function<bool(const data::RewardInputs& row)> applies;
};

// Returns a value of the `reward` option in a form that means the same from any folder.
std::string absolute_reward(const std::string& given);

// Throws an InputError if a reward is unknown, or its file can't be loaded within `seconds`.
std::vector<Reward> load_rewards(const std::vector<std::string>& given, double seconds);

// Returns the last number in a text, such as -3, 1,250.5 or 3/4.
std::optional<double> last_number(std::string_view text);

}  // namespace graft::workflows
