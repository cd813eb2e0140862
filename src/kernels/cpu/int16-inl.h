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

#include "kernels/cpu/integer_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {

inline constexpr int64_t kInt16Depth = 640;  // Of a block.
inline constexpr float kLength = 32760;
// Added to every length, so that zeros need no special case. A block shorter than this loses precision.
inline constexpr float kShortest = 1e-30F;
// Between these, a sum of squares has neither overflowed nor lost anything that matters to underflow.
inline constexpr float kLeastSquares = 1e-30F;
inline constexpr float kMostSquares = 1e37F;

// The length of `count` values `step` apart, given their sum of squares in single precision.
HWY_INLINE float block_length(float squares, const float* values, int64_t count, int64_t step) {
  if (HWY_LIKELY(squares > kLeastSquares && squares < kMostSquares)) return std::sqrt(squares);
  double exact = 0;
  for (int64_t i = 0; i < count; ++i) exact += static_cast<double>(values[i * step]) * values[i * step];
  return static_cast<float>(std::sqrt(exact)) + kShortest;
}

// The low 16 bits of each lane are x * factor, rounded to the nearest integer.
HWY_INLINE auto rounded_bits(V x, V factor) { return hn::BitCast(kU32, hn::MulAdd(x, factor, splat(0x1.8p23F))); }

// Writes one row of A's chunks. The scale is NaN or infinite if any value is, so that a product doesn't hide them.
HWY_INLINE RowScale int16_row(const float* values, int64_t count, int32_t* words) {
  constexpr int64_t kInChunk = 2 * kChunkWords;
  const float length = block_length(dot(values, values, count), values, count, 1);
  const V factor = splat(kLength / length);
  const auto store = [&](V first, V second, int64_t at) HWY_ATTR {
    const auto low = hn::BitCast(kI16, rounded_bits(first, factor));
    const auto high = hn::BitCast(kI16, rounded_bits(second, factor));
    hn::Store(hn::BitCast(kI32, hn::ConcatEven(kI16, high, low)), kI32,
              words + at / kInChunk * kChunkSize + at % kInChunk / 2);
  };
  const auto load_padded = [&](int64_t at) HWY_ATTR {
    return at < count ? hn::LoadN(kF, values + at, std::min(kLanes, count - at)) : hn::Zero(kF);
  };
  int64_t at = 0;
  for (; at + kPanel <= count; at += kPanel) store(hn::LoadU(kF, values + at), hn::LoadU(kF, values + at + kLanes), at);
  for (; at < round_up(count, kInChunk); at += kPanel) store(load_padded(at), load_padded(at + kLanes), at);
  return {length / kLength};
}

// From a panel [depth][kPanel] of floats.
HWY_INLINE void int16_panel(const float* panel, int64_t depth, float* out) {
  V squares[4] = {hn::Zero(kF), hn::Zero(kF), hn::Zero(kF), hn::Zero(kF)};
  const auto square = [&](int64_t k, auto i) HWY_ATTR {
    const V value = hn::Load(kF, panel + k * kPanel + i * kLanes);
    squares[i] = hn::MulAdd(value, value, squares[i]);
  };
  for (int64_t k = 0; k + 2 <= depth; k += 2) unrolled<4>([&](auto i) HWY_ATTR { square(k, i); });
  if (depth % 2 != 0) unrolled<2>([&](auto i) HWY_ATTR { square(depth - 1, i); });
  HWY_ALIGN float lengths[kPanel];
  hn::Store(hn::Add(squares[0], squares[2]), kF, lengths);
  hn::Store(hn::Add(squares[1], squares[3]), kF, lengths + kLanes);
  for (int64_t j = 0; j < kPanel; ++j) lengths[j] = block_length(lengths[j], panel + j, depth, kPanel);

  V factors[2];
  unrolled<2>([&](auto half) HWY_ATTR {
    const V length = hn::Load(kF, lengths + half * kLanes);
    factors[half] = hn::Div(splat(kLength), length);
    hn::Store(hn::Div(length, splat(kLength)), kF, out + half * kLanes);
  });
  for (int64_t k = 0; k < depth; k += 2) {
    unrolled<2>([&](auto half) HWY_ATTR {
      const float* from = panel + k * kPanel + half * kLanes;
      const V next = k + 1 < depth ? hn::Load(kF, from + kPanel) : hn::Zero(kF);
      const auto even = hn::BitCast(kI16, rounded_bits(hn::Load(kF, from), factors[half]));
      const auto odd = hn::BitCast(kI16, hn::ShiftLeft<16>(rounded_bits(next, factors[half])));
      hn::Store(hn::BitCast(kF, hn::OddEven(odd, even)), kF, out + (1 + k / 2) * kPanel + half * kLanes);
    });
  }
  std::fill(out + (1 + ceil_div(depth, 2)) * kPanel, out + integer_panel_rows(depth, Arithmetic::kInt16) * kPanel,
            0.0F);
}

}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
