// What this processor can do, for choosing kernels and precisions.
#pragma once

#include <string>

namespace graft::kernels::cpu {

// Returns the name of the instruction set that the kernels use here, such as "AVX2".
std::string simd_target();
// Whether bf16 products run on Intel's matrix unit, where they are faster even than int8's in the vector registers.
bool runs_amx_kernels();
// Whether this is an Arm processor with SDOT, the dot product of bytes. Highway has no target for that alone: its
// NEON_BF16 also needs bf16, which Graviton2 and Ampere Altra lack. So the int8 tile asks here.
bool has_dot_product();
// Whether this processor multiplies pairs of 16-bit integers faster than floats.
bool int16_is_faster();
// Whether this processor multiplies bytes faster than 16-bit integers.
bool int8_is_faster();
// Whether this processor multiplies bf16 faster than floats, as AMD's AVX512-BF16 and Intel's AMX do. Intel's
// AVX512-BF16 is no faster than its fp32.
bool bf16_is_faster();
// Whether Arithmetic::kBf16 can be used at all. The VNNI kernels need the AVX512-BF16 instruction, and the kernels of
// other instruction sets emulate it.
bool can_multiply_bf16();

}  // namespace graft::kernels::cpu
