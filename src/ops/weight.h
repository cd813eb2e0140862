#pragma once

#include "kernels/types.h"
#include "ops/tensor.h"

namespace graft::ops {

// A matrix [out, in], as it is stored.
struct Weight {
  Tensor values;  // f32, bf16 or f16; or NF4 codes, two a byte.
  Tensor scales;  // NF4 only: f32, one for each block of codes.
  int64_t out = 0;
  int64_t in = 0;
  bool transposed = false;  // `values` is [in, out], as GPT-2 has it.
  // The value of each code, as a constant that outlives the weight. bitsandbytes' FP4 is NF4 with another table, so
  // what is said of NF4 weights holds for FP4 ones too.
  const std::array<float, 16>* code_values = &kernels::kNf4Codes;

  // Copies of a frozen weight in the layouts that a backend's kernels read for x Wᵀ and for dy W. Either may be
  // undefined. With both, `values` has no elements.
  struct Prepared {
    Tensor forward, backward;
  } prepared;

  static Weight of(const Tensor& values, bool transposed = false) {
    return {values, {}, values.size(transposed ? 1 : 0), values.size(transposed ? 0 : 1), transposed};
  }
  bool is_nf4() const { return scales.defined(); }
  Tensor expanded() const;  // f32 [out, in]
};

// What bitsandbytes' double quantisation leaves of NF4 scales: 8 bits each, in groups of 256, around their mean.
Tensor double_quantized(const Tensor& scales);

}  // namespace graft::ops
