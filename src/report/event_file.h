#pragma once

#include "base/json.h"

namespace graft::report {

// Writes a run's curves for TensorBoard. Each start of a run adds a file, whose first events tell TensorBoard to
// discard the earlier files' steps from `first_step` on.
class EventFile {
 public:
  EventFile(const fs::path& folder, int64_t first_step);

  void record(const Json& line);  // Takes a line of metrics.jsonl.
  void sync() { file_.sync(); }

 private:
  void write_event(int64_t step, const std::string& content);

  File file_;
};

// Whether an EventFile has been opened in this folder.
bool has_event_file(const fs::path& folder);

}  // namespace graft::report
