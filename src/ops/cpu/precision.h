// Maps each precision setting to the arithmetic of each kind of matrix product on the CPU. Everything other than matrix
// products always runs in fp32.
#pragma once

#include <string>

#include "kernels/cpu/arithmetic.h"

namespace graft::ops {

enum class Precision {
  kFp32,
  kInt16,  // Products with frozen weights are in int16, and the others in fp32.
  // Products with weights are in int16. Those that sum over tokens are in bf16, where that is faster than fp32.
  kInt16Bf16,
  kInt16Int8,  // Like kInt16Bf16, but the backward products with frozen weights are in int8.
  kInt8,       // Like kInt16Int8, but the forward products with frozen weights are in int8 too.
  kBf16,       // Needs kernels::cpu::can_multiply_bf16().
};

struct ArithmeticOfProducts {
  using Arithmetic = kernels::cpu::Arithmetic;

  Arithmetic frozen_forward = Arithmetic::kFp32;    // x Wᵀ
  Arithmetic frozen_backward = Arithmetic::kFp32;   // dy W
  Arithmetic trained = Arithmetic::kFp32;           // x Wᵀ and dy W, when W is trained.
  Arithmetic shrink_forward = Arithmetic::kFp32;    // An adapter's u = x Aᵀ
  Arithmetic shrink_backward = Arithmetic::kFp32;   // du = dy B
  Arithmetic expand_forward = Arithmetic::kFp32;    // u Bᵀ
  Arithmetic expand_backward = Arithmetic::kFp32;   // du A
  Arithmetic weight_gradients = Arithmetic::kFp32;  // The gradients of W, A and B.
  Arithmetic attention_scores = Arithmetic::kFp32;
  Arithmetic attention_sums = Arithmetic::kFp32;

  // Chooses the arithmetic for `precision` on this processor.
  static ArithmeticOfProducts of(Precision precision);
  std::string description() const;
};

}  // namespace graft::ops
