// Answers every row of a data set.
#pragma once

#include "workflows/generate.h"
#include "workflows/stop.h"

namespace graft::workflows {

// Writes each row's columns and a `prediction` to spec.output, in the rows' order. Without an output, the report's text
// is those rows as JSON Lines. A signal stops it with the finished rows written, and the same spec then continues.
Outcome predict(GenerateSpec spec, const ListenForStop& listen_for_stop);

}  // namespace graft::workflows
