#include "kernels/cpu/simd.h"

#include <hwy/targets.h>

#include <cstdlib>

#include "kernels/support.h"

namespace graft::kernels::cpu {
namespace {

using Simd = Kernels;
GRAFT_ON_EVERY_TARGET(Simd);

TEST_P(Simd, NamesItsInstructionSetAndWhichIntegersAreFaster) {
  // `make arm-check` sets this to the instruction set of the processor that it emulates.
  if (const char* expected = std::getenv("GRAFT_EXPECTED_SIMD")) {
    EXPECT_EQ(simd_target(), expected);
  }
  if (HWY_ARCH_ARM_A64) {
    EXPECT_EQ(int8_is_faster(), simd_target() == "NEON_DOTPROD");
    EXPECT_FALSE(int16_is_faster());
  } else {
    EXPECT_EQ(simd_target(), runs_amx_kernels() ? "AMX" : hwy::TargetName(GetParam()));
    EXPECT_EQ(int8_is_faster(), GetParam() <= HWY_AVX3_DL);  // Better targets have lower bits.
    EXPECT_TRUE(int16_is_faster());
  }
}

}  // namespace
}  // namespace graft::kernels::cpu
