#include "ops/cpu/precision.h"

#include <fmt/format.h>

#include "kernels/cpu/simd.h"

namespace graft::ops {

ArithmeticOfProducts ArithmeticOfProducts::of(Precision precision) {
  using enum Arithmetic;
  if (precision == Precision::kFp32) return {};
  if (precision == Precision::kInt16) return {.frozen_forward = kInt16, .frozen_backward = kInt16};
  // Attention scores stay in int16 even here. The softmax depends on their differences, which are small beside the
  // scores themselves, so they need int16's extra bits.
  if (precision == Precision::kBf16) {
    return {.frozen_forward = kBf16,
            .frozen_backward = kBf16,
            .trained = kBf16,
            .shrink_forward = kBf16,
            .shrink_backward = kBf16,
            .expand_forward = kBf16,
            .expand_backward = kBf16,
            .weight_gradients = kBf16,
            .attention_scores = kInt16,
            .attention_sums = kBf16};
  }

  const Arithmetic forward = precision == Precision::kInt8 ? kCoarseInt8 : kInt16;
  const Arithmetic backward = precision == Precision::kInt16Int8 ? kInt8 : forward;
  const Arithmetic integers = kernels::cpu::int16_is_faster() ? kInt16 : kFp32;
  // Products that sum over tokens have no natural blocks to give a scale to, so they need floating point.
  const Arithmetic floats = kernels::cpu::bf16_is_faster() ? kBf16 : kFp32;
  // An adapter's products down to its rank ("shrink") reuse the rounded operand of the frozen product beside them. Its
  // products back up ("expand") have so short an inner dimension that applying the integer scales takes much of their
  // time. So they use int16 only in the forward pass, where the accuracy is worth it.
  return {.frozen_forward = forward,
          .frozen_backward = backward,
          .trained = integers,
          .shrink_forward = forward,
          .shrink_backward = backward,
          .expand_forward = forward == kInt16 ? integers : floats,
          .expand_backward = floats,
          .weight_gradients = floats,
          .attention_scores = integers,
          .attention_sums = floats};
}

std::string ArithmeticOfProducts::description() const {
  const auto name_of = [](Arithmetic arithmetic) {
    using enum Arithmetic;
    return arithmetic == kFp32 ? "fp32" : arithmetic == kBf16 ? "bf16" : arithmetic == kInt16 ? "int16" : "int8";
  };
  if (frozen_forward == frozen_backward) return name_of(frozen_forward);
  return fmt::format("{} forward and {} backward", name_of(frozen_forward), name_of(frozen_backward));
}

}  // namespace graft::ops
