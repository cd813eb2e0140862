#pragma once

#include "workflows/fine_tune/objective_spec.h"
#include "workflows/inputs/constraint_spec.h"
#include "workflows/inputs/data_spec.h"
#include "workflows/inputs/tuned_model.h"
#include "workflows/report.h"

namespace graft::workflows {

struct EvaluateSpec {
  ModelSpec model;
  ObjectiveSpec objective;  // Only its name counts, which says how the rows are read.
  DataSpec data;            // Without sources, the rows are the run's own validation rows.
  bool generate = false;
  ConstraintSpec constraint;
  std::string output;
  int64_t worst = 3;
  bool no_base = false;
  Compute compute;

  Options options();
};

// Measures the mean loss over the data's trained tokens; with `generate`, also the share of answers that are right. A
// tuned model's base is measured on the same rows.
Report evaluate(EvaluateSpec spec);

}  // namespace graft::workflows
