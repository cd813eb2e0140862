// The weights of FP8 and MXFP4 checkpoints, which keep each matrix's scales in a tensor beside it.
#pragma once

#include "formats/weights_file.h"
#include "ops/weight.h"

namespace graft::formats {

using Fp8Block = std::array<int64_t, 2>;  // The rows and columns that share a scale, unless a whole matrix does.

bool is_fp8(const NamedTensors& tensors, const std::string& module);
bool is_mxfp4(const NamedTensors& tensors, const std::string& module);

// These remove a module's tensors, and return its [out, in] matrix, whose values stay a view of the file. An InputError
// opens with `place`.
ops::Weight take_fp8(NamedTensors& tensors, const std::string& module, int64_t out, int64_t in, Fp8Block block,
                     const std::string& place);
ops::Weight take_mxfp4(NamedTensors& tensors, const std::string& module, int64_t out, int64_t in,
                       const std::string& place);

}  // namespace graft::formats
