// Rounds the operands of a product to bf16, to the nearest value and ties to even.
#if defined(GRAFT_BF16_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_BF16_INL_H
#undef GRAFT_BF16_INL_H
#else
#define GRAFT_BF16_INL_H
#endif

#include <array>

#include "kernels/cpu/gemm/operands-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {

// Rounds two vectors and packs them two values to a word: all of `first`, then all of `second`.
HWY_INLINE V bf16_in_order(V first, V second) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL
  V words;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(words.raw) : "v"(first.raw), "v"(second.raw));
  return words;
#else
  return hn::BitCast(kF, hn::OrderedDemote2To(hn::Repartition<hwy::bfloat16_t, Floats>(), first, second));
#endif
}

// Rounds two vectors and interleaves them: word j holds even[j] and then odd[j].
HWY_INLINE V bf16_interleaved(V even, V odd) {
  const auto halves = hn::BitCast(kI16, bf16_in_order(even, odd));
#if HWY_MAX_BYTES == 64
  alignas(64) static constexpr auto kOrder = [] {
    std::array<int16_t, 2 * kLanes> order{};
    for (size_t i = 0; i < order.size(); ++i) order[i] = static_cast<int16_t>(i / 2 + i % 2 * kLanes);
    return order;
  }();
  return hn::BitCast(kF, hn::TableLookupLanes(halves, hn::SetTableIndices(kI16, kOrder.data())));
#else
  return hn::BitCast(kF, hn::InterleaveWholeLower(kI16, halves, hn::ConcatUpperUpper(kI16, halves, halves)));
#endif
}

// Writes one row of A.
HWY_INLINE void bf16_row(const float* values, int64_t count, float* words) {
  write_pairs(values, count, words, [](V first, V second) HWY_ATTR { return bf16_in_order(first, second); });
}

// Packs part of B: each two rows of `values` become one row of words in `out`. The number of columns must be a multiple
// of kLanes.
HWY_INLINE void bf16_columns(ConstMatrix values, float* out, int64_t out_stride) {
  for (int64_t k = 0; k < values.rows; k += 2, out += out_stride) {
    for (int64_t j = 0; j < values.columns; j += kLanes) {
      const V odd = k + 1 < values.rows ? hn::LoadU(kF, values.row(k + 1) + j) : hn::Zero(kF);
      hn::StoreU(bf16_interleaved(hn::LoadU(kF, values.row(k) + j), odd), kF, out + j);
    }
  }
}

}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
