// Rounds the operands of a product to block-scaled 8-bit integers.
//
// Eight bits can't hold an outlier beside ordinary values. So each 64 depths of both operands are first multiplied by
// D H, where D is a fixed diagonal of random signs and H is the Hadamard matrix. (D H)(D H)ᵀ = 64 I, so the exact
// product only gains a known factor, but an outlier is spread over all 64 values. A block is then one row of A, or one
// column of B, over a stretch of the depth, and its largest magnitude becomes 127.
#if defined(GRAFT_INT8_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_INT8_INL_H
#undef GRAFT_INT8_INL_H
#else
#define GRAFT_INT8_INL_H
#endif

#include <array>

#include "kernels/cpu/integer_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {

// Of a block. A shallower one errs less, and spends more of the tile's time on scaling its sums.
inline constexpr int64_t kInt8Depth = 256;
inline constexpr int64_t kRotated = 4 * kChunkWords;
inline constexpr float kLargestByte = 127;
inline constexpr float kLeastPeak = 1e-30F;  // Added to every largest magnitude, so that zeros need no special case.

// D's diagonal. Without it, values that are alike would all add up in H's first column.
alignas(64) inline constexpr std::array<float, kRotated> kSigns = [] {
  constexpr uint64_t kBits = 0x9E3779B97F4A7C15;
  std::array<float, kRotated> signs{};
  for (size_t i = 0; i < signs.size(); ++i) signs[i] = (kBits >> i & 1) != 0 ? -1 : 1;
  return signs;
}();

// The Hadamard transform across Count vectors, lane by lane.
template <int Count, int Step = 1>
HWY_INLINE void butterflies(V (&values)[Count]) {
  if constexpr (Step < Count) {
    unrolled<Count>([&](auto i) HWY_ATTR {
      if constexpr ((i & Step) == 0) {
        const V low = values[i];
        values[i] = hn::Add(low, values[i + Step]);
        values[i + Step] = hn::Sub(low, values[i + Step]);
      }
    });
    butterflies<Count, 2 * Step>(values);
  }
}

// The same across the lanes of one vector.
template <int Step = 1>
HWY_INLINE V butterflies_in_lanes(V value) {
  if constexpr (Step < kLanes) {
    const auto lanes = hn::Iota(kI32, 0);
    const V partner = hn::TableLookupLanes(value, hn::IndicesFromVec(kF, hn::Xor(lanes, hn::Set(kI32, Step))));
    const V sign = hn::IfThenElse(hn::RebindMask(kF, hn::TestBit(lanes, hn::Set(kI32, Step))), splat(-1), splat(1));
    return butterflies_in_lanes<2 * Step>(hn::MulAdd(value, sign, partner));
  } else {
    return value;
  }
}

// Max may pass over a NaN, so this is summed beside it: 0, or NaN if the value isn't finite. A rotation spreads such a
// value over all its results, so one of them is enough.
HWY_INLINE V nan_unless_finite(V value) { return hn::Mul(value, hn::Zero(kF)); }

// Writes one row of A's chunks. The scale is NaN if any value isn't finite, so that a product doesn't hide it.
HWY_INLINE RowScale int8_row(const float* values, int64_t count, int32_t* words) {
  constexpr int kVectors = kRotated / kLanes;
  HWY_ALIGN float rotated[kInt8Depth];
  V peaks = hn::Zero(kF);
  V faults = hn::Zero(kF);
  for (int64_t first = 0; first < count; first += kRotated) {
    const float* from = values + first;
    if (count - first < kRotated) {
      std::fill(std::copy(from, values + count, rotated + first), rotated + first + kRotated, 0.0F);
      from = rotated + first;
    }
    V block[kVectors];
    unrolled<kVectors>([&](auto i) HWY_ATTR {
      block[i] = butterflies_in_lanes(hn::Mul(hn::LoadU(kF, from + i * kLanes), hn::Load(kF, &kSigns[i * kLanes])));
    });
    butterflies(block);
    unrolled<kVectors>([&](auto i) HWY_ATTR {
      peaks = hn::Max(peaks, hn::Abs(block[i]));
      hn::Store(block[i], kF, rotated + first + i * kLanes);
    });
    faults = hn::Add(faults, nan_unless_finite(block[0]));
  }
  const float peak = hn::ReduceMax(kF, peaks) + hn::GetLane(faults) + kLeastPeak;
  const V factor = splat(kLargestByte / peak);
  const hn::Rebind<int8_t, Floats> bytes;
  Sums total = hn::Zero(kI32);
  for (int64_t first = 0; first < count; first += kRotated, words += kChunkSize) {
    unrolled<kVectors>([&](auto i) HWY_ATTR {
      const Sums integers = hn::NearestInt(hn::Mul(hn::Load(kF, rotated + first + i * kLanes), factor));
      total = hn::Add(total, integers);
      hn::StoreU(hn::DemoteTo(bytes, integers), bytes, reinterpret_cast<int8_t*>(words) + i * kLanes);
    });
  }
  // Unsigned, because the integers of a row that isn't finite are arbitrary.
  return {peak / kLargestByte,
          static_cast<int32_t>(0U - static_cast<uint32_t>(hn::ReduceSum(kI32, total)) * kByteOffset)};
}

// Rotates kRotated rows of a panel's left or right half in place, in two passes of 8 by 8. Raises `peaks` to each
// column's largest magnitude.
HWY_INLINE void rotate_columns(float* rows, V& peaks) {
  constexpr int kRadix = 8;
  V block[kRadix];
  for (int64_t first = 0; first < kRotated; first += kRadix) {
    unrolled<kRadix>([&](auto i) HWY_ATTR {
      block[i] = hn::Mul(hn::Load(kF, rows + (first + i) * kPanel), splat(kSigns[first + i]));
    });
    butterflies(block);
    unrolled<kRadix>([&](auto i) HWY_ATTR { hn::Store(block[i], kF, rows + (first + i) * kPanel); });
  }
  for (int64_t first = 0; first < kRadix; ++first) {
    unrolled<kRadix>([&](auto i) HWY_ATTR { block[i] = hn::Load(kF, rows + (first + i * kRadix) * kPanel); });
    butterflies(block);
    unrolled<kRadix>([&](auto i) HWY_ATTR {
      peaks = hn::Max(peaks, hn::Abs(block[i]));
      hn::Store(block[i], kF, rows + (first + i * kRadix) * kPanel);
    });
  }
}

// From a panel [depth][kPanel] of floats, which it overwrites. That must have room for whole rotations.
HWY_INLINE void int8_panel(float* panel, int64_t depth, float* out) {
  const int64_t padded = round_up(depth, kRotated);
  std::fill(panel + depth * kPanel, panel + padded * kPanel, 0.0F);
  for (int64_t column = 0; column < kPanel; column += kLanes) {
    V peaks = hn::Zero(kF);
    V faults = hn::Zero(kF);
    for (int64_t first = 0; first < padded; first += kRotated) {
      rotate_columns(panel + first * kPanel + column, peaks);
      faults = hn::Add(faults, nan_unless_finite(hn::Load(kF, panel + first * kPanel + column)));
    }
    peaks = hn::Add(hn::Add(peaks, faults), splat(kLeastPeak));
    hn::Store(hn::Div(peaks, splat(kLargestByte * kRotated)), kF, out + column);
    const V factor = hn::Div(splat(kLargestByte), peaks);
    for (int64_t k = 0; k < padded; k += 4) {
      // Adding 1.5 * 2^23 leaves the rounded value, plus 128, in the low byte, with zeros in the byte above it.
      const auto byte = [&](int64_t i) HWY_ATTR {
        const V value = hn::Load(kF, panel + (k + i) * kPanel + column);
        return hn::BitCast(kU32, hn::MulAdd(value, factor, splat(0x1.8p23F + 128)));
      };
      const auto low = hn::And(hn::Or(byte(0), hn::ShiftLeft<8>(byte(1))), hn::Set(kU32, 0xFFFF));
      auto word = hn::Or3(low, hn::ShiftLeft<16>(byte(2)), hn::ShiftLeft<24>(byte(3)));
      if constexpr (kByteOffset == 0) word = hn::Xor(word, hn::Set(kU32, 0x80808080));
      hn::Store(hn::BitCast(kF, word), kF, out + (1 + k / 4) * kPanel + column);
    }
  }
}

}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
