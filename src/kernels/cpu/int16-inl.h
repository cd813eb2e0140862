// Products in block-scaled 16-bit integers.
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
#include <cstring>

#include "kernels/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {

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

// Writes `count` values, then zeros up to a multiple of kPanel. Returns the scale, which is NaN or infinite if any
// value is, so that a product doesn't hide them.
HWY_INLINE float quantize_row(const float* values, int64_t count, int16_t* out) {
  const float length = block_length(dot(values, values, count), values, count, 1);
  const V factor = splat(kLength / length);
  const auto store = [&](V first, V second, int64_t at) HWY_ATTR {
    const auto low = hn::BitCast(kI16, rounded_bits(first, factor));
    const auto high = hn::BitCast(kI16, rounded_bits(second, factor));
    hn::StoreU(hn::ConcatEven(kI16, high, low), kI16, out + at);
  };
  int64_t at = 0;
  for (; at + kPanel <= count; at += kPanel) store(hn::LoadU(kF, values + at), hn::LoadU(kF, values + at + kLanes), at);
  if (at < count) {
    const int64_t first = std::min(kLanes, count - at);
    store(hn::LoadN(kF, values + at, first), hn::LoadN(kF, values + at + first, count - at - first), at);
  }
  return length / kLength;
}

// An integer panel is a row of kPanel float scales, then a row for each pair of depths with the pair side by side.
constexpr int64_t int16_panel_rows(int64_t depth) { return 1 + ceil_div(depth, 2); }

HWY_INLINE void quantize_panel(const float* panel, int64_t depth, float* out) {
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
}

// sum + a[2i] * b[2i] + a[2i + 1] * b[2i + 1]
template <class Pairs, class Sums>
HWY_INLINE Sums add_pair_products(Pairs a, Pairs b, Sums sum) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL
  Sums unused = hn::Zero(kI32);
  return hn::ReorderWidenMulAccumulate(kI32, a, b, sum, unused);  // One VNNI instruction.
#elif HWY_TARGET == HWY_AVX2
  // The tile leaves one register for the product. GCC would do all 12 multiplications first and spill, at half the
  // speed.
  __m256i product;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum.raw), "=&x"(product) : "x"(a.raw), "x"(b.raw));
  return sum;
#else
  return hn::Add(sum, hn::WidenMulPairwiseAdd(kI32, a, b));
#endif
}

// Rows of A from quantize_row, with a scale for each.
struct Int16Rows {
  const int16_t* data;
  int64_t stride;
  const float* scales;
};

// `alpha` is a reference, and the function is closed to optimisation across calls, because the loop needs every
// register.
template <int Rows>
[[gnu::noipa]] HWY_FLATTEN void int16_tile(const Int16Rows& a, const float* panel, int64_t depth, const float& alpha,
                                           const TileOutput& c) {
  hn::Vec<decltype(kI32)> sums[2][Rows];
  unrolled<Rows>([&](auto i) HWY_ATTR {
    sums[0][i] = sums[1][i] = hn::Zero(kI32);
    hwy::Prefetch(c.data + i * c.stride);
  });
  const int16_t* column = a.data;
  const int64_t stride = a.stride;
  for (const float *b = panel + kPanel, *end = b + ceil_div(depth, 2) * kPanel; b != end; b += kPanel, column += 2) {
    const auto b_left = hn::BitCast(kI16, hn::Load(kF, b));
    const auto b_right = hn::BitCast(kI16, hn::Load(kF, b + kLanes));
    unrolled<Rows>([&](auto i) HWY_ATTR {
      int32_t pair = 0;
      std::memcpy(&pair, column + i * stride, sizeof pair);
      const auto value = hn::BitCast(kI16, hn::Set(kI32, pair));
      sums[0][i] = add_pair_products(value, b_left, sums[0][i]);
      sums[1][i] = add_pair_products(value, b_right, sums[1][i]);
    });
  }
  V scaled[2][Rows];
  unrolled<2>([&](auto half) HWY_ATTR {
    const V column_scales = hn::Mul(hn::Load(kF, panel + half * kLanes), splat(alpha));
    unrolled<Rows>([&](auto i) HWY_ATTR {
      scaled[half][i] = hn::Mul(hn::Mul(hn::ConvertTo(kF, sums[half][i]), column_scales), splat(a.scales[i]));
    });
  });
  store_tile(scaled[0], scaled[1], c);
}

}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
