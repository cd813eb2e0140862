// Calls reward functions that are written in Python. python/graft/_reward_server.py is the other end.
#pragma once

#include "base/process.h"
#include "workflows/rollouts/rewards.h"

namespace graft::workflows {

class PythonRewards {
 public:
  // Starts a Python process for a file's functions. With no file, it connects to the program that started the run.
  explicit PythonRewards(const std::string& file);

  // Throws an Error unless there is such a function.
  void check(const std::string& function, double seconds);
  // Throws a RewardFailure.
  RewardValues call(const std::string& function, const RewardQuery& query);

 private:
  Json exchange(const Json& request, std::chrono::steady_clock::time_point deadline);

  Descriptor socket_;
  std::optional<ChildProcess> process_;
};

}  // namespace graft::workflows
