#pragma once

namespace graft::kernels::cpu {

// How a product's operands are rounded. Its sums are always exact integers or single precision.
enum class Arithmetic {
  kFp32,
  kInt16,  // See int16-inl.h.
  kInt8,   // See int8-inl.h.
};

}  // namespace graft::kernels::cpu
