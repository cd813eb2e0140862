#pragma once

#include "base/json.h"

namespace graft::cli {

// Megatron's log line, from the lines of metrics.jsonl.
class IterationLog {
 public:
  IterationLog(int64_t interval, int64_t steps, int64_t batch_size)
      : interval_(interval), steps_(steps), batch_size_(batch_size) {}

  void add(const Json& line);

 private:
  struct Interval {
    int64_t steps = 0, skipped = 0, not_finite = 0;
    double seconds = 0, loss = 0;
  };

  int64_t interval_, steps_, batch_size_;
  Interval so_far_;
};

}  // namespace graft::cli
