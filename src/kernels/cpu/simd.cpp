#include "kernels/cpu/simd.h"

#include <hwy/targets.h>
#include <sys/auxv.h>

#include "kernels/cpu/gemm/amx.h"

namespace graft::kernels::cpu {
namespace {

bool runs_vnni_kernels() { return (hwy::SupportedTargets() & HWY_TARGETS & HWY_AVX3_DL) != 0; }

}  // namespace

std::string simd_target() {
  if (HWY_ARCH_ARM_A64) return has_dot_product() ? "NEON_DOTPROD" : "NEON";
  if (runs_amx_kernels()) return "AMX";
  const int64_t usable = hwy::SupportedTargets() & HWY_TARGETS;
  return hwy::TargetName(usable & -usable);  // Better targets have lower bits.
}

bool runs_amx_kernels() { return runs_vnni_kernels() && has_amx(); }

bool has_dot_product() {
#if HWY_ARCH_ARM_A64
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return false;
#endif
}

// Every x86 has pmaddwd. NEON's widening multiply does no more products than its float multiply.
bool int16_is_faster() { return HWY_ARCH_X86 != 0; }

// Without a dot-product instruction, bytes must be widened, and are no faster than int16.
bool int8_is_faster() { return has_dot_product() || runs_vnni_kernels(); }

bool bf16_is_faster() {
#if HWY_ARCH_X86
  return runs_vnni_kernels() && can_multiply_bf16() && (__builtin_cpu_is("amd") || has_amx());
#else
  return false;
#endif
}

bool can_multiply_bf16() {
#if HWY_ARCH_X86
  return !runs_vnni_kernels() || __builtin_cpu_supports("avx512bf16");
#else
  return true;
#endif
}

}  // namespace graft::kernels::cpu
