#include "kernels/cpu/simd.h"

#include <hwy/targets.h>

namespace graft::kernels::cpu {

std::string simd_target() {
  const int64_t usable = hwy::SupportedTargets() & HWY_TARGETS;
  return hwy::TargetName(usable & -usable);  // Better targets have lower bits.
}

// Every x86 has pmaddwd. NEON's widening multiply does as many products as its float one.
bool int16_is_faster() { return HWY_ARCH_X86 != 0; }

// Without an instruction for bytes, widening them costs as much as int16 does.
bool int8_is_faster() { return (hwy::SupportedTargets() & HWY_TARGETS & HWY_AVX3_DL) != 0; }

}  // namespace graft::kernels::cpu
