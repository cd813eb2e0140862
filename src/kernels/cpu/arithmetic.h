// The number formats in which the CPU can multiply matrices.
#pragma once

namespace graft::kernels::cpu {

// How a product's operands are rounded. The accumulators are always exact integers or fp32.
enum class Arithmetic {
  kFp32,
  kInt16,       // See gemm/int16-inl.h.
  kInt8,        // See gemm/int8-inl.h.
  kCoarseInt8,  // int8 with larger blocks, so fewer scales: faster, and a little less accurate.
  kBf16,        // Needs can_multiply_bf16() of simd.h.
};

constexpr bool is_int8(Arithmetic arithmetic) {
  return arithmetic == Arithmetic::kInt8 || arithmetic == Arithmetic::kCoarseInt8;
}
constexpr bool is_integer(Arithmetic arithmetic) { return arithmetic == Arithmetic::kInt16 || is_int8(arithmetic); }

}  // namespace graft::kernels::cpu
