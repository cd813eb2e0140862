// Sends a run's settings and curves to an experiment tracker.
//
// A tracker follows the run's metrics.jsonl from a thread or a process of its own, so training never waits for it, and
// a failure is only a warning. It first asks the service which steps it has. So a resumed run continues its curves, and
// fills in whatever the service missed while it was down.
#pragma once

#include <memory>
#include <vector>

#include "base/json.h"

namespace graft::tracking {

struct TrackedRun {
  fs::path folder;
  std::string name;
  std::string id;  // It is random, and is kept in the folder for when the run resumes.
  Json settings;   // Each value is text, with ~ for a home folder.

  static TrackedRun in(const fs::path& folder);
};

// Destroying a tracker sends the last metrics, and waits for that only while the service keeps answering.
class Tracker {
 public:
  virtual ~Tracker() = default;
  virtual void mark_finished() = 0;  // Without this, the run is reported as killed.
};

std::vector<std::string> tracker_names();

// Throws an InputError if the tracker's variables or its package are missing. It sends nothing.
void check_tracker(const std::string& name);
std::unique_ptr<Tracker> start_tracker(const std::string& name, const fs::path& run_folder);

void check_mlflow();
void check_wandb();
std::unique_ptr<Tracker> start_mlflow(TrackedRun run);
std::unique_ptr<Tracker> start_wandb(const TrackedRun& run);

}  // namespace graft::tracking
