// Vector helpers for the kernels. Highway includes a file like this once for each instruction set.
#if defined(GRAFT_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_VECTOR_INL_H
#undef GRAFT_VECTOR_INL_H
#else
#define GRAFT_VECTOR_INL_H
#endif

#include <hwy/highway.h>

#include "base/random.h"
#include "kernels/cpu/context.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using V = hn::Vec<Floats>;
inline constexpr Floats kF;
inline constexpr hn::RebindToSigned<Floats> kI32;
inline constexpr hn::RebindToUnsigned<Floats> kU32;
inline constexpr hn::Repartition<int16_t, Floats> kI16;
inline constexpr int64_t kLanes = hn::MaxLanes(kF);  // This is exact, because only fixed-width targets are compiled.

HWY_INLINE V splat(float value) { return hn::Set(kF, value); }

// Calls body(0) ... body(N - 1) with constants, so that arrays of vectors stay in registers.
template <int N, class Body>
HWY_INLINE void unrolled(const Body& body) {
  if constexpr (N > 0) {
    unrolled<N - 1>(body);
    body(std::integral_constant<int, N - 1>());
  }
}

// Calls body(rows) with `rows`, which is from 1 to N, as a compile-time constant.
template <int N, class Body>
HWY_INLINE void with_rows(int64_t rows, const Body& body) {
  if (rows >= N) return body(std::integral_constant<int, N>());
  if constexpr (N > 1) with_rows<N - 1>(rows, body);
}

// Prefetches a cache line with exclusive ownership. After a plain prefetch, a store would still have to wait for the
// line to be taken from any other core that has read it.
HWY_INLINE void prefetch_to_write(const float* address) {
#if HWY_ARCH_X86
  asm volatile("prefetchw %a0" : : "p"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

// A row of a matrix that a kernel reads or writes from top to bottom. Each access also prefetches the same column of a
// later row. The hardware prefetcher restarts at every page, and out-of-order execution doesn't run far enough ahead in
// an arithmetic-heavy loop to make up for that.
template <class T>
struct StreamedRow {
  StreamedRow(MatrixView<T> matrix, int64_t row, int64_t column = 0)
      : data(matrix.row(row) + column), ahead(matrix.stride * (matrix.columns >= 1024 ? 1 : 2)) {}

  T* data;
  int64_t ahead;
};

// The lanes of one loop iteration, from element `at` on. Whole is a full vector, and Partial is the first `count`
// lanes, at the end of a row.
struct Whole {
  int64_t at;
  HWY_INLINE V load(const float* row) const { return hn::LoadU(kF, row + at); }
  HWY_INLINE void store(V value, float* row) const { hn::StoreU(value, kF, row + at); }
  HWY_INLINE V load(StreamedRow<const float> row) const {
    __builtin_prefetch(row.data + row.ahead + at);
    return load(row.data);
  }
  HWY_INLINE void store(V value, StreamedRow<float> row) const {
    prefetch_to_write(row.data + row.ahead + at);
    store(value, row.data);
  }
  HWY_INLINE static V keep(V value, V /*otherwise*/) { return value; }
};
struct Partial {
  int64_t at;
  int64_t count;
  HWY_INLINE V load(const float* row) const { return hn::LoadN(kF, row + at, count); }
  HWY_INLINE void store(V value, float* row) const { hn::StoreN(value, kF, row + at, count); }
  HWY_INLINE V load(StreamedRow<const float> row) const { return load(row.data); }
  HWY_INLINE void store(V value, StreamedRow<float> row) const { store(value, row.data); }
  HWY_INLINE V keep(V value, V otherwise) const { return hn::IfThenElse(hn::FirstN(kF, count), value, otherwise); }
};

// Calls body(lanes) across `count` values. Lanes past the end load as zero and aren't stored.
template <class Body>
HWY_INLINE HWY_FLATTEN void for_lanes(int64_t count, const Body& body) {
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) body(Whole{at});
  if (at < count) body(Partial{at, count - at});
}

// Returns Σ term(lanes). It uses two accumulators, because an addition has a longer latency than a load.
template <class Term>
HWY_INLINE HWY_FLATTEN float sum_over(int64_t count, const Term& term) {
  V even = hn::Zero(kF);
  V odd = hn::Zero(kF);
  int64_t at = 0;
  for (; at + 2 * kLanes <= count; at += 2 * kLanes) {
    even = hn::Add(even, term(Whole{at}));
    odd = hn::Add(odd, term(Whole{at + kLanes}));
  }
  for (; at < count; at += kLanes) {
    const Partial lanes{at, std::min(kLanes, count - at)};
    even = hn::Add(even, lanes.keep(term(lanes), hn::Zero(kF)));
  }
  return hn::ReduceSum(kF, hn::Add(even, odd));
}

HWY_INLINE float dot(const float* a, const float* b, int64_t count) {
  return sum_over(count, [&](auto lanes) HWY_ATTR { return hn::Mul(lanes.load(a), lanes.load(b)); });
}

HWY_INLINE float largest(const float* values, int64_t count) {
  V best = hn::Neg(hn::Inf(kF));
  for_lanes(count, [&](auto lanes) HWY_ATTR { best = hn::Max(best, lanes.keep(lanes.load(values), best)); });
  return hn::ReduceMax(kF, best);
}

// to = factor * from
HWY_INLINE void scale_into(const float* from, float factor, int64_t count, float* to) {
  for_lanes(count, [&](auto lanes) HWY_ATTR { lanes.store(hn::Mul(lanes.load(from), splat(factor)), to); });
}

// to += factor * from
HWY_INLINE void add_into(const float* from, float factor, int64_t count, float* to) {
  for_lanes(count,
            [&](auto lanes) HWY_ATTR { lanes.store(hn::MulAdd(lanes.load(from), splat(factor), lanes.load(to)), to); });
}

// Prefetches `count` values, for reading or for writing.
HWY_INLINE void prefetch_values(const float* values, int64_t count, bool to_write = false) {
  for (int64_t at = 0; at < count; at += 16)
    to_write ? prefetch_to_write(values + at) : __builtin_prefetch(values + at);
}

// e^x for x <= 0, within 2 ulp: x = n ln 2 + r, and a Taylor series in r. Below e^-60 it gives 0, which keeps
// subnormals out of the products that follow. NaN stays NaN.
HWY_INLINE V exp_negative(V x) {
  const V shifted = hn::MulAdd(x, splat(1.44269504F), splat(0x1.8p23F));  // Its low bits are n, rounded.
  const V n = hn::Sub(shifted, splat(0x1.8p23F));
  const V r = hn::MulAdd(n, splat(2.12194440e-4F), hn::MulAdd(n, splat(-0.693359375F), x));
  // The series is evaluated by Estrin's scheme, since latency limits the speed, not the number of operations.
  const V square = hn::Mul(r, r);
  const V middle = hn::MulAdd(hn::MulAdd(r, splat(1.0F / 120), splat(1.0F / 24)), square,
                              hn::MulAdd(r, splat(1.0F / 6), splat(0.5F)));
  const V last = hn::Mul(hn::MulAdd(r, splat(1.0F / 5040), splat(1.0F / 720)), square);
  const V series = hn::MulAdd(hn::MulAdd(last, square, middle), square, hn::Add(r, splat(1)));
  const auto exponent = hn::Add(hn::ShiftLeft<23>(hn::BitCast(kU32, shifted)), hn::Set(kU32, 127U << 23));
  return hn::IfThenZeroElse(hn::Lt(x, splat(-60)), hn::Mul(series, hn::BitCast(kF, exponent)));
}

// Returns cap * tanh(x / cap). Near 0 it uses the Taylor series, since 1 - e^-2y suffers cancellation there.
HWY_INLINE V soft_capped(V x, float cap) {
  const V y = hn::Abs(hn::Mul(x, splat(1 / cap)));
  const V square = hn::Mul(y, y);
  V series = splat(62.0F / 2835);
  for (const float term : {-17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F}) series = hn::MulAdd(series, square, splat(term));
  const V e = exp_negative(hn::Mul(y, splat(-2)));
  const V far = hn::Mul(splat(cap), hn::Div(hn::Sub(splat(1), e), hn::Add(splat(1), e)));
  return hn::IfThenElse(hn::Lt(y, splat(0.25F)), hn::Mul(x, series), hn::CopySign(far, x));
}

// Returns the derivative of soft_capped, given its result. For a masked score of -infinity it returns 0.
HWY_INLINE V soft_cap_slope(V capped, float cap) {
  const V ratio = hn::Mul(capped, splat(1 / cap));
  return hn::ZeroIfNegative(hn::NegMulAdd(ratio, ratio, splat(1)));
}

HWY_INLINE void soft_cap(float* values, int64_t count, float cap) {
  if (cap == 0) return;
  for_lanes(count, [&](auto lanes) HWY_ATTR { lanes.store(soft_capped(lanes.load(values), cap), values); });
}

// Returns each lane's dropout factor, 0 or 1 / (1 - p), by the counter-based rule of base/random.h.
template <class Unsigned>
HWY_INLINE V dropout_factors(Unsigned keys, Unsigned elements, float probability) {
  auto x = hn::Xor(keys, hn::Mul(elements, hn::Set(kU32, kMixFirst)));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<16>(x)), hn::Set(kU32, kMixFirst));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<15>(x)), hn::Set(kU32, kMixSecond));
  x = hn::Xor(x, hn::ShiftRight<15>(x));
  const auto dropped = hn::Lt(x, hn::Set(kU32, drop_threshold(probability)));
  return hn::IfThenZeroElse(hn::RebindMask(kF, dropped), splat(1 / (1 - probability)));
}

// Returns the key that seeds the dropout mask of one token. Attention has one for each head.
HWY_INLINE uint32_t dropout_key(const Dropout& dropout, int64_t token, int64_t head = 0) {
  return mix32(static_cast<uint32_t>(dropout.keys[token]) ^ mix32(dropout.site + static_cast<uint32_t>(head)));
}

}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
