// Rounds the operands of a product to block-scaled 16-bit integers.
//
// A block is one row of A, or one column of B, over a stretch of the depth. It is scaled to a Euclidean length of
// kLength. Then no element overflows 16 bits and, by Cauchy-Schwarz, no dot product overflows 32, however long the
// block is. Scaling by the largest element would have to allow for every element being that large: over 576 values it
// would leave an outlier 11 bits where this leaves 15, and activations have outliers.
#if defined(GRAFT_INT16_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_INT16_INL_H
#undef GRAFT_INT16_INL_H
#else
#define GRAFT_INT16_INL_H
#endif

#include <cmath>

#include "kernels/cpu/gemm/operands-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {

inline constexpr int64_t kInt16Depth = 640;  // The most values in a block.
inline constexpr float kLength = 32760;
// Added to every length, so that zeros need no special case. A block shorter than this loses precision.
inline constexpr float kShortest = 1e-30F;
// A sum of squares between these bounds has neither overflowed nor lost anything that matters to underflow.
inline constexpr float kLeastSquares = 1e-30F;
inline constexpr float kMostSquares = 1e37F;

// Returns the Euclidean length of `count` values that are `step` apart. `squares` is their sum of squares in single
// precision; if that is out of range, the sum is redone in double.
HWY_INLINE float block_length(float squares, const float* values, int64_t count, int64_t step) {
  if (HWY_LIKELY(squares > kLeastSquares && squares < kMostSquares)) return std::sqrt(squares);
  double exact = 0;
  for (int64_t i = 0; i < count; ++i) exact += static_cast<double>(values[i * step]) * values[i * step];
  return static_cast<float>(std::sqrt(exact)) + kShortest;
}

// The low 16 bits of each lane are x * factor, rounded to the nearest integer.
HWY_INLINE auto rounded_bits(V x, V factor) { return hn::BitCast(kU32, hn::MulAdd(x, factor, splat(0x1.8p23F))); }

// Writes one row of A. The scale is NaN or infinite if any value is, so that a product doesn't hide them.
HWY_INLINE RowScale int16_row(const float* values, int64_t count, float* words) {
  const float length = block_length(dot(values, values, count), values, count, 1);
  const V factor = splat(kLength / length);
  write_pairs(values, count, words, [factor](V first, V second) HWY_ATTR {
    const auto low = hn::BitCast(kI16, rounded_bits(first, factor));
    const auto high = hn::BitCast(kI16, rounded_bits(second, factor));
    return hn::BitCast(kF, hn::ConcatEven(kI16, high, low));
  });
  return {length / kLength};
}

// Writes the left or right half of a panel, from kLanes columns of floats [depth][kPanel].
HWY_INLINE void int16_columns(const float* values, int64_t depth, float* out) {
  V squares[4] = {hn::Zero(kF), hn::Zero(kF), hn::Zero(kF), hn::Zero(kF)};
  const auto square = [&](int64_t k, V& sum) HWY_ATTR {
    const V value = hn::Load(kF, values + k * kPanel);
    sum = hn::MulAdd(value, value, sum);
  };
  int64_t row = 0;
  for (; row + 4 <= depth; row += 4) unrolled<4>([&](auto i) HWY_ATTR { square(row + i, squares[i]); });
  for (; row < depth; ++row) square(row, squares[0]);
  const V total = hn::Add(hn::Add(squares[0], squares[1]), hn::Add(squares[2], squares[3]));
  V length = hn::Sqrt(total);
  if (!hn::AllTrue(kF, hn::And(hn::Gt(total, splat(kLeastSquares)), hn::Lt(total, splat(kMostSquares))))) {
    HWY_ALIGN float lengths[kLanes];
    hn::Store(total, kF, lengths);
    for (int64_t j = 0; j < kLanes; ++j) lengths[j] = block_length(lengths[j], values + j, depth, kPanel);
    length = hn::Load(kF, lengths);
  }

  const V factor = hn::Div(splat(kLength), length);
  hn::Store(hn::Div(length, splat(kLength)), kF, out);
  for (int64_t k = 0; k < depth; k += 2) {
    const float* from = values + k * kPanel;
    const V next = k + 1 < depth ? hn::Load(kF, from + kPanel) : hn::Zero(kF);
    const auto even = hn::BitCast(kI16, rounded_bits(hn::Load(kF, from), factor));
    const auto odd = hn::BitCast(kI16, hn::ShiftLeft<16>(rounded_bits(next, factor)));
    hn::Store(hn::BitCast(kF, hn::OddEven(odd, even)), kF, out + (1 + k / 2) * kPanel);
  }
}

}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
