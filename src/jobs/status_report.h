// A run's progress, sent to Kubeflow Trainer's status server.
#pragma once

#include <cstdint>
#include <memory>

#include "base/json.h"

namespace graft::jobs {

// Does nothing without KUBEFLOW_TRAINER_SERVER_URL. Reports go from a thread of its own, so the caller never waits for
// the server, and a failure is only a warning. On destruction it sends what is new, which takes at most ten seconds.
class StatusReport {
 public:
  // Only one rank of a job should make one.
  explicit StatusReport(int64_t steps);
  StatusReport(const StatusReport&) = delete;
  StatusReport& operator=(const StatusReport&) = delete;
  ~StatusReport();

  void record(const Json& line);  // Takes a line of metrics.jsonl.
  void finish();                  // Call it once the result is written. Until then, progress stays below 100%.

 private:
  class Sender;
  std::unique_ptr<Sender> sender_;
};

}  // namespace graft::jobs
