// How far an export's answers are from those of the model that it was made from.
#pragma once

#include "export/source.h"

namespace graft::exporting {

struct Drift {
  int64_t tokens = 0;
  int64_t changed_tokens = 0;  // Where another token is now the likeliest.
  double largest = 0;          // Of any logit.
  double mean = 0;
};

// Loads the model in `folder`, and runs both on a short text in fp32.
Drift measure_drift(const Source& source, const fs::path& folder);

}  // namespace graft::exporting
