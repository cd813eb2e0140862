// The memory layout of the operands of C = A B, as the register tile (tile-inl.h) reads them.
//
// The depth is the inner dimension, K. Both operands are made of 32-bit words, each of which holds several values
// along the depth: one in fp32, two in bf16 and int16, or four in int8. In memory a word has the type float, whatever
// its bits mean. A is stored as rows of words, and B is split into panels of kPanel columns.
#if defined(GRAFT_OPERANDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_OPERANDS_INL_H
#undef GRAFT_OPERANDS_INL_H
#else
#define GRAFT_OPERANDS_INL_H
#endif

#include "kernels/cpu/arithmetic.h"
#include "kernels/cpu/vectors/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {

inline constexpr int64_t kPanel = 2 * kLanes;  // The columns in a panel.
inline constexpr int64_t kRotated = 64;        // int8's Hadamard rotation takes this many values at a time.
inline constexpr int64_t kReadAhead = 1024;    // How many values ahead a row of A is prefetched while it is rounded.

constexpr int64_t depths_in_word(Arithmetic arithmetic) {
  return arithmetic == Arithmetic::kFp32 ? 1 : is_int8(arithmetic) ? 4 : 2;
}
// The depth is padded with zeros to a whole word, or in int8 to a whole rotation.
constexpr int64_t words_in(int64_t depth, Arithmetic arithmetic) {
  if (is_int8(arithmetic)) return round_up(depth, kRotated) / 4;
  return arithmetic == Arithmetic::kFp32 ? depth : ceil_div(depth, 2);
}

// A panel of B has a row of kPanel words for each word of the depth. In integer arithmetic, a row that holds the
// columns' scales comes first.
constexpr int64_t panel_rows(int64_t depth, Arithmetic arithmetic) {
  return (is_integer(arithmetic) ? 1 : 0) + words_in(depth, arithmetic);
}

// x86 multiplies unsigned bytes by signed ones, so there B's bytes are stored with this offset added. To cancel it,
// each accumulator starts at -kByteOffset times the sum of A's row. Arm's dot product takes two signed operands.
inline constexpr int32_t kByteOffset = HWY_ARCH_X86 ? 128 : 0;

// The scale of a row of A over one stretch of the depth, in integer arithmetic. `first_sum` is the value at which its
// accumulators start (see kByteOffset).
struct RowScale {
  float scale = 0;
  int32_t first_sum = 0;
};

// Rows of A, over one stretch of the depth.
struct WordRows {
  Arithmetic arithmetic;
  const float* words;
  int64_t stride;
  int64_t depth;                     // In words.
  const RowScale* scales = nullptr;  // One for each row in integer arithmetic, and otherwise null.

  static WordRows in_fp32(ConstMatrix a) { return {Arithmetic::kFp32, a.data, a.stride, a.columns}; }
  WordRows from_row(int64_t row) const {
    return {arithmetic, words + row * stride, stride, depth, scales == nullptr ? nullptr : scales + row};
  }
};

// Consecutive panels of B, over one stretch of the depth.
struct Panels {
  const float* data;
  int64_t step;             // The distance between panels, in words.
  int64_t stride = kPanel;  // The distance between rows of a panel, in words.

  Panels from_column(int64_t column) const { return {data + column / kPanel * step + column % kPanel, step, stride}; }
};

// Writes one row of A in 16 bits, padded with zeros to a whole vector. `round` makes a vector of words from two
// consecutive vectors of values.
template <class Round>
HWY_INLINE void write_pairs(const float* values, int64_t count, float* words, const Round& round) {
  for (; count >= 2 * kLanes; count -= 2 * kLanes, values += 2 * kLanes, words += kLanes) {
    prefetch_values(values + kReadAhead, 2 * kLanes);
    hn::Store(round(hn::LoadU(kF, values), hn::LoadU(kF, values + kLanes)), kF, words);
  }
  if (count == 0) return;
  const V second = count > kLanes ? hn::LoadN(kF, values + kLanes, count - kLanes) : hn::Zero(kF);
  hn::Store(round(hn::LoadN(kF, values, std::min(kLanes, count)), second), kF, words);
}

}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
