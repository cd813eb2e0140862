#pragma once

#include "workflows/inputs/data_spec.h"
#include "workflows/inputs/tuned_model.h"
#include "workflows/report.h"

namespace graft::workflows {

struct EvaluateSpec {
  ModelSpec model;
  DataSpec data;
  bool generate = false;
  Compute compute;

  Options options();
};

// Measures the mean loss over the data's trained tokens; with `generate`, also the share of answers that match exactly.
Report evaluate(EvaluateSpec spec);

}  // namespace graft::workflows
