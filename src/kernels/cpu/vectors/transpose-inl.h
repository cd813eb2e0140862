// Transposes 32-bit values.
#if defined(GRAFT_TRANSPOSE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_TRANSPOSE_INL_H
#undef GRAFT_TRANSPOSE_INL_H
#else
#define GRAFT_TRANSPOSE_INL_H
#endif

#include "kernels/cpu/vectors/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {

// Loads four floats from each of the rows 0, 4, 8 ... into consecutive 128-bit blocks of one vector.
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

// out[k][j] = rows[j][k], for kLanes rows and k < count. Shuffles stay inside 128-bit blocks, where they are cheapest.
HWY_INLINE void transpose_lanes(const float* rows, int64_t stride, int64_t count, float* out, int64_t out_stride) {
  int64_t k = 0;
  for (; k + 4 <= count; k += 4) {
    const float* from = rows + k;
    const V r0 = load_quads(kF, from, stride);
    const V r1 = load_quads(kF, from + stride, stride);
    const V r2 = load_quads(kF, from + 2 * stride, stride);
    const V r3 = load_quads(kF, from + 3 * stride, stride);
    const V low02 = hn::InterleaveLower(kF, r0, r2);
    const V low13 = hn::InterleaveLower(kF, r1, r3);
    const V high02 = hn::InterleaveUpper(kF, r0, r2);
    const V high13 = hn::InterleaveUpper(kF, r1, r3);
    float* to = out + k * out_stride;
    hn::StoreU(hn::InterleaveLower(kF, low02, low13), kF, to);
    hn::StoreU(hn::InterleaveUpper(kF, low02, low13), kF, to + out_stride);
    hn::StoreU(hn::InterleaveLower(kF, high02, high13), kF, to + 2 * out_stride);
    hn::StoreU(hn::InterleaveUpper(kF, high02, high13), kF, to + 3 * out_stride);
  }
  for (; k < count; ++k) {
    for (int64_t j = 0; j < kLanes; ++j) hwy::CopySameSize(rows + j * stride + k, out + k * out_stride + j);
  }
}

}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
