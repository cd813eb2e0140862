// What each precision means for each kind of product on the CPU. All but the products is always fp32.
#pragma once

#include <string>

#include "kernels/cpu/arithmetic.h"

namespace graft::ops {

enum class Precision {
  kFp32,
  kInt16,      // Products with frozen weights are in int16, and the others in fp32.
  kInt16Bf16,  // All products have 16 bits: int16 with weights, and bf16 for sums over tokens where that is faster.
  kInt16Int8,  // The same, but the backward pass of frozen products is in int8.
  kInt8,       // Their forward pass is in int8 too.
  kBf16,       // Only where kernels::cpu::can_multiply_bf16().
};

struct ArithmeticOfProducts {
  using Arithmetic = kernels::cpu::Arithmetic;

  Arithmetic frozen_forward = Arithmetic::kFp32;    // x Wᵀ
  Arithmetic frozen_backward = Arithmetic::kFp32;   // dy W
  Arithmetic trained = Arithmetic::kFp32;           // Both of those, where W trains.
  Arithmetic shrink_forward = Arithmetic::kFp32;    // An adapter's u = x Aᵀ
  Arithmetic shrink_backward = Arithmetic::kFp32;   // du = dy B
  Arithmetic expand_forward = Arithmetic::kFp32;    // u Bᵀ
  Arithmetic expand_backward = Arithmetic::kFp32;   // du A
  Arithmetic weight_gradients = Arithmetic::kFp32;  // Of W, A and B.
  Arithmetic attention_scores = Arithmetic::kFp32;
  Arithmetic attention_sums = Arithmetic::kFp32;

  // On this processor.
  static ArithmeticOfProducts of(Precision precision);
  std::string description() const;
};

}  // namespace graft::ops
