// transformers 5 holds a layer of all the experts as one tensor, with gate before up, and some checkpoints are saved
// so. Graft holds each expert's matrices apart. These two convert between the layouts.
#pragma once

#include "formats/safetensors.h"
#include "model/config.h"

namespace graft::model {

// Replaces each stack by views of it, under the names of the experts' own modules.
void unstack_experts(formats::NamedTensors& tensors, const Config& config);

// Returns the tensors of a whole model as transformers reads them. For most families, that is as they are.
std::vector<formats::PlannedTensor> in_saved_layout(std::vector<formats::PlannedTensor> tensors, const Config& config);

}  // namespace graft::model
