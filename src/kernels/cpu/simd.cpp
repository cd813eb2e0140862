#include "kernels/cpu/simd.h"

#include <hwy/targets.h>
#include <sys/auxv.h>

namespace graft::kernels::cpu {

std::string simd_target() {
  if (HWY_ARCH_ARM_A64) return has_dot_product() ? "NEON_DOTPROD" : "NEON";
  const int64_t usable = hwy::SupportedTargets() & HWY_TARGETS;
  return hwy::TargetName(usable & -usable);  // Better targets have lower bits.
}

bool has_dot_product() {
#if HWY_ARCH_ARM_A64
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return false;
#endif
}

// Every x86 has pmaddwd. NEON's widening multiply does as many products as its float one.
bool int16_is_faster() { return HWY_ARCH_X86 != 0; }

// Without an instruction for bytes, widening them costs as much as int16 does.
bool int8_is_faster() { return has_dot_product() || (hwy::SupportedTargets() & HWY_TARGETS & HWY_AVX3_DL) != 0; }

}  // namespace graft::kernels::cpu
