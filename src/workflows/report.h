#pragma once

#include "base/json.h"

namespace graft::workflows {

// What a workflow has to say when it ends, once for programs and once for people.
struct Report {
  Json json;
  std::string text;
};

// How a workflow that can be stopped has ended.
struct Outcome {
  Report report;        // Empty if it was stopped.
  int stop_signal = 0;  // The signal that stopped it, or 0 if it finished.
};

}  // namespace graft::workflows
