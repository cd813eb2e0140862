#pragma once

#include <string>

namespace graft::kernels::cpu {

// The instruction set that the kernels run on here: "AVX2".
std::string simd_target();
// Whether it multiplies pairs of 16-bit integers faster than floats.
bool int16_is_faster();
// Than int16.
bool int8_is_faster();

}  // namespace graft::kernels::cpu
