// The register tile under every matrix product: 6 rows by 2 vectors. Its 12 sums, 2 vectors of B and a broadcast of
// A fit AVX2's 16 registers, and 12 independent sums cover the latency of two multiply-add units.
#if defined(GRAFT_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_TILE_INL_H
#undef GRAFT_TILE_INL_H
#else
#define GRAFT_TILE_INL_H
#endif

#include <hwy/cache_control.h>

#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {

inline constexpr int64_t kTileRows = 6;
inline constexpr int64_t kPanel = 2 * kLanes;  // A tile's columns.

// Where a tile goes: C = sums, or C += sums.
struct TileOutput {
  float* data;
  int64_t stride;
  int64_t columns;  // At most kPanel.
  bool accumulate;
};

// A[i][k] is data[i * row_step + k * depth_step].
struct Strided {
  const float* data;
  int64_t row_step;
  int64_t depth_step;
};

// Calls body(0) ... body(N - 1) with constants, so that arrays of vectors stay in registers.
template <int N, class Body>
HWY_INLINE void unrolled(const Body& body) {
  if constexpr (N > 0) {
    unrolled<N - 1>(body);
    body(std::integral_constant<int, N - 1>());
  }
}

// Calls body(rows) with `rows`, from 1 to kTileRows, as a constant.
template <int N = kTileRows, class Body>
HWY_INLINE void with_rows(int64_t rows, const Body& body) {
  if (rows >= N) return body(std::integral_constant<int, N>());
  if constexpr (N > 1) with_rows<N - 1>(rows, body);
}

template <int Rows>
HWY_INLINE void store_tile(const V (&left)[Rows], const V (&right)[Rows], const TileOutput& c) {
  if (HWY_LIKELY(c.columns == kPanel)) {
    float* const data = c.data;
    const int64_t stride = c.stride;
    const bool accumulate = c.accumulate;
    unrolled<Rows>([&](auto i) HWY_ATTR {
      float* row = data + i * stride;
      hn::StoreU(accumulate ? hn::Add(left[i], hn::LoadU(kF, row)) : left[i], kF, row);
      hn::StoreU(accumulate ? hn::Add(right[i], hn::LoadU(kF, row + kLanes)) : right[i], kF, row + kLanes);
    });
    return;
  }
  HWY_ALIGN float sums[Rows][kPanel];
  unrolled<Rows>([&](auto i) HWY_ATTR {
    hn::Store(left[i], kF, sums[i]);
    hn::Store(right[i], kF, sums[i] + kLanes);
  });
  for (int64_t i = 0; i < Rows; ++i) {
    float* row = c.data + i * c.stride;
    for (int64_t j = 0; j < c.columns; ++j) row[j] = sums[i][j] + (c.accumulate ? row[j] : 0);
  }
}

// alpha * A[Rows, depth] * B[depth, kPanel]. All kPanel columns of B are read.
template <int Rows>
HWY_NOINLINE HWY_FLATTEN void float_tile(const Strided& a, const float* b, int64_t b_stride, int64_t depth, float alpha,
                                         const TileOutput& c) {
  V left[Rows];
  V right[Rows];
  unrolled<Rows>([&](auto i) HWY_ATTR {
    left[i] = right[i] = hn::Zero(kF);
    hwy::Prefetch(c.data + i * c.stride);
  });
  const float* column = a.data;
  const int64_t row_step = a.row_step;
  const int64_t depth_step = a.depth_step;
  for (const float* end = b + depth * b_stride; b != end; b += b_stride, column += depth_step) {
    const V b_left = hn::LoadU(kF, b);
    const V b_right = hn::LoadU(kF, b + kLanes);
    unrolled<Rows>([&](auto i) HWY_ATTR {
      const V value = splat(column[i * row_step]);
      left[i] = hn::MulAdd(value, b_left, left[i]);
      right[i] = hn::MulAdd(value, b_right, right[i]);
    });
  }
  if (alpha != 1) {
    unrolled<Rows>([&](auto i) HWY_ATTR {
      left[i] = hn::Mul(left[i], splat(alpha));
      right[i] = hn::Mul(right[i], splat(alpha));
    });
  }
  store_tile(left, right, c);
}

// Four floats from each of the rows 0, 4, 8 ..., side by side.
template <class D>
HWY_INLINE hn::Vec<D> load_quads(D d, const float* row, int64_t stride) {
  if constexpr (hn::MaxLanes(D()) == 4) {
    return hn::LoadU(d, row);
  } else {
    constexpr hn::Half<D> kHalf;
    return hn::Combine(d, load_quads(kHalf, row + hn::MaxLanes(kHalf) * stride, stride),
                       load_quads(kHalf, row, stride));
  }
}

// panel[k][j] = rows[j][k], for all kPanel rows. Shuffles stay inside 128-bit blocks, where they are cheapest.
HWY_INLINE void transpose_into_panel(const float* rows, int64_t stride, int64_t depth, float* panel) {
  int64_t k = 0;
  for (; k + 4 <= depth; k += 4) {
    unrolled<2>([&](auto half) HWY_ATTR {
      const float* from = rows + half * kLanes * stride + k;
      const V r0 = load_quads(kF, from, stride);
      const V r1 = load_quads(kF, from + stride, stride);
      const V r2 = load_quads(kF, from + 2 * stride, stride);
      const V r3 = load_quads(kF, from + 3 * stride, stride);
      const V low02 = hn::InterleaveLower(kF, r0, r2);
      const V low13 = hn::InterleaveLower(kF, r1, r3);
      const V high02 = hn::InterleaveUpper(kF, r0, r2);
      const V high13 = hn::InterleaveUpper(kF, r1, r3);
      float* to = panel + k * kPanel + half * kLanes;
      hn::StoreU(hn::InterleaveLower(kF, low02, low13), kF, to);
      hn::StoreU(hn::InterleaveUpper(kF, low02, low13), kF, to + kPanel);
      hn::StoreU(hn::InterleaveLower(kF, high02, high13), kF, to + 2 * kPanel);
      hn::StoreU(hn::InterleaveUpper(kF, high02, high13), kF, to + 3 * kPanel);
    });
  }
  for (; k < depth; ++k) {
    for (int64_t j = 0; j < kPanel; ++j) panel[k * kPanel + j] = rows[j * stride + k];
  }
}

}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
