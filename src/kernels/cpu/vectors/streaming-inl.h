// Two inner loops for decoding, whose rows come from main memory and not from a cache. Each prefetches for the next
// call.
#if defined(GRAFT_STREAMING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_STREAMING_INL_H
#undef GRAFT_STREAMING_INL_H
#else
#define GRAFT_STREAMING_INL_H
#endif

#include "kernels/cpu/vectors/widen-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {

// A prefetch cursor that advances by `step` bytes at each fetch(). The address is an integer and not a pointer, since
// it may run past the end of the data.
struct Lookahead {
  uintptr_t address;
  int64_t step;

  Lookahead(const void* from, int64_t skip, int64_t bytes_a_vector)
      : address(reinterpret_cast<uintptr_t>(from) + skip), step(bytes_a_vector) {}

  HWY_INLINE void fetch() {
    hwy::Prefetch(reinterpret_cast<const char*>(address));  // NOLINT(performance-no-int-to-ptr)
    address += step;
  }
};

// sums[i][j] is the dot product of row i of A with the `a.columns` elements of `b` from starts[j] on. Each start must
// satisfy the reader's is_aligned().
template <int Rows, int Columns, class Reader>
HWY_INLINE HWY_FLATTEN void dot_tile(ConstMatrix a, Reader b, const int64_t (&starts)[Columns], Lookahead& lookahead,
                                     float (&sums)[Rows][Columns]) {
  V partial[Rows][Columns];
  unrolled<Rows * Columns>([&](auto n) HWY_ATTR { partial[n / Columns][n % Columns] = hn::Zero(kF); });
  Lookahead ahead = lookahead;
  int64_t k = 0;
  for (; k + kLanes <= a.columns; k += kLanes) {
    ahead.fetch();
    V weights[Columns];
    unrolled<Columns>([&](auto j) HWY_ATTR { weights[j] = b.vector(starts[j] + k); });
    unrolled<Rows>([&](auto i) HWY_ATTR {
      const V values = hn::LoadU(kF, a.row(i) + k);
      unrolled<Columns>([&](auto j) HWY_ATTR { partial[i][j] = hn::MulAdd(values, weights[j], partial[i][j]); });
    });
  }
  lookahead = ahead;
  unrolled<Rows * Columns>(
      [&](auto n) HWY_ATTR { sums[n / Columns][n % Columns] = hn::ReduceSum(kF, partial[n / Columns][n % Columns]); });
  for (; k < a.columns; ++k) {
    for (int j = 0; j < Columns; ++j) {
      const float weight = b.one(starts[j] + k);
      for (int i = 0; i < Rows; ++i) sums[i][j] += a.row(i)[k] * weight;
    }
  }
}

inline constexpr int kMixedRows = 4;  // add_rows adds this many rows in one pass over its result.

// to += Σ_k factors[k] * row k
HWY_INLINE HWY_FLATTEN void add_rows(const float* factors, ConstMatrix rows, Lookahead& lookahead, float* to) {
  Lookahead ahead = lookahead;
  int64_t k = 0;
  for (; k + kMixedRows <= rows.rows; k += kMixedRows) {
    V splats[kMixedRows];
    unrolled<kMixedRows>([&](auto i) HWY_ATTR { splats[i] = splat(factors[k + i]); });
    for_lanes(rows.columns, [&](auto lanes) HWY_ATTR {
      ahead.fetch();
      ahead.fetch();
      V sum = lanes.load(to);
      unrolled<kMixedRows>([&](auto i) HWY_ATTR { sum = hn::MulAdd(splats[i], lanes.load(rows.row(k + i)), sum); });
      lanes.store(sum, to);
    });
  }
  lookahead = ahead;
  for (; k < rows.rows; ++k) add_into(rows.row(k), factors[k], rows.columns, to);
}

}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
