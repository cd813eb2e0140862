#pragma once

namespace graft::kernels::cpu {

// How a product's operands are rounded. Its sums are always exact integers or single precision.
enum class Arithmetic {
  kFp32,
  kInt16,       // See int16-inl.h.
  kInt8,        // See int8-inl.h.
  kCoarseInt8,  // The same with fewer scales: faster, and it errs a little more.
  kBf16,        // Only where can_multiply_bf16() of simd.h.
};

constexpr bool is_int8(Arithmetic arithmetic) {
  return arithmetic == Arithmetic::kInt8 || arithmetic == Arithmetic::kCoarseInt8;
}
constexpr bool is_integer(Arithmetic arithmetic) { return arithmetic == Arithmetic::kInt16 || is_int8(arithmetic); }

}  // namespace graft::kernels::cpu
