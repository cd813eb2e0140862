#pragma once

#include <functional>

#include "base/json.h"

namespace graft::train {
class Trainer;
}  // namespace graft::train

namespace graft::workflows {

// Follows a run on one rank: the run's folder, a job's progress reports, a front end's logs and extra files. Any of
// the callbacks may be empty. They are listed in the order in which they come, and an exception from one ends the run.
struct Observer {
  std::function<void()> on_start;                    // The weights have yet to be read.
  std::function<void()> before_steps;                // The model is on its device.
  std::function<void(const Json& line)> on_metrics;  // Takes each line of metrics.jsonl.
  // Comes after the step's validation and before its checkpoint. It may use collectives if every rank has it.
  std::function<void(const train::Trainer& trainer, int64_t step)> after_step;
  // The weights are about to be written to `folder`, a new checkpoint's or the run's own. Only rank 0 is told.
  std::function<void(const fs::path& folder)> on_save;
  std::function<void()> on_success;  // The result is saved, and the run didn't diverge.
};

}  // namespace graft::workflows
