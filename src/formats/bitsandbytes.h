// Weights that bitsandbytes has quantised to NF4 or FP4, as transformers saves them.
#pragma once

#include "formats/safetensors.h"
#include "ops/weight.h"

namespace graft::formats {

// Some modules of a quantised model are left unquantised, so each module must be checked.
bool is_4bit(const NamedTensors& tensors, const std::string& module);

// Removes the module's codes, scales and their description from `tensors`. The codes stay a view of the file.
// Throws an InputError that opens with `place` if they don't make a matrix [out, in].
ops::Weight take_4bit(NamedTensors& tensors, const std::string& module, int64_t out, int64_t in,
                      const std::string& place);

}  // namespace graft::formats
