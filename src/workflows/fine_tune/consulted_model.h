// Loads the frozen model that an objective consults.
#pragma once

#include "workflows/fine_tune/model.h"

namespace graft::workflows {

struct Consulted {
  std::optional<ModelToConsult> model;  // It is empty if the objective needs none.
  std::string fingerprint;              // It is empty unless the model has weights of its own.
};

// `student` must have its final tokens and adapter. `longest_row` is in tokens. Pins the teacher's revision in `spec`.
Consulted load_consulted_model(FineTuneSpec& spec, const train::ObjectiveSettings& objective,
                               const LoadedModel& student, int64_t longest_row, parallel::Groups groups);

}  // namespace graft::workflows
