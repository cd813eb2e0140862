#pragma once

#include <string>

namespace graft::kernels::cpu {

// The instruction set that the kernels run on here: "AVX2".
std::string simd_target();
// Whether this is an Arm processor with SDOT, the dot product of bytes. Highway has no target for that alone: its
// NEON_BF16 also needs bf16, which Graviton2 and Ampere Altra lack. So the int8 tile asks here.
bool has_dot_product();
// Whether it multiplies pairs of 16-bit integers faster than floats.
bool int16_is_faster();
// Than int16.
bool int8_is_faster();

}  // namespace graft::kernels::cpu
