// Rounds the operands of a product to block-scaled 8-bit integers.
//
// Eight bits can't hold an outlier beside ordinary values. So each 64 values along the depth, in both operands, are
// first multiplied by D H, where D is a fixed diagonal of random signs and H is the Hadamard matrix. This is called a
// rotation below. (D H)(D H)ᵀ = 64 I, so the exact product only gains a known factor, but an outlier is spread over all
// 64 values. A block is then one row of A, or one column of B, over a stretch of the depth, and is scaled so that its
// largest magnitude (its peak) becomes 127.
#if defined(GRAFT_INT8_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAFT_INT8_INL_H
#undef GRAFT_INT8_INL_H
#else
#define GRAFT_INT8_INL_H
#endif

#include <array>

#include "kernels/cpu/gemm/operands-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {

// The most values in a block. A shorter block is more accurate, but the tile spends more time on scaling its sums.
inline constexpr int64_t kInt8Depth = 256;
inline constexpr int64_t kCoarseInt8Depth = 640;
inline constexpr int64_t kWordsInRotation = kRotated / 4;
inline constexpr float kLargestByte = 127;
inline constexpr float kLeastPeak = 1e-30F;  // Added to every largest magnitude, so that zeros need no special case.

// D's diagonal. Without the signs, values that are alike would all add up in H's first column.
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

// The Hadamard transform across the lanes of one vector.
template <int Step = 1>
HWY_INLINE V butterflies_in_lanes(V value) {
  if constexpr (Step < kLanes) {
    alignas(64) static constexpr auto kSignOfOwn = [] {
      std::array<float, kLanes> signs{};
      for (size_t i = 0; i < signs.size(); ++i) signs[i] = (i & Step) != 0 ? -1 : 1;
      return signs;
    }();
    V partner;
    if constexpr (Step <= 2) {
      partner = Step == 1 ? hn::Shuffle2301(value) : hn::Shuffle1032(value);
    } else {
      partner = hn::TableLookupLanes(value, hn::IndicesFromVec(kF, hn::Xor(hn::Iota(kI32, 0), hn::Set(kI32, Step))));
    }
    return butterflies_in_lanes<2 * Step>(hn::MulAdd(value, hn::Load(kF, kSignOfOwn.data()), partner));
  } else {
    return value;
  }
}

// Returns 0, or NaN if the value isn't finite. Max may ignore a NaN, so this is summed beside the maximum to keep one.
// A rotation spreads a non-finite value over all its results, so it is enough to test one of them.
HWY_INLINE V nan_unless_finite(V value) { return hn::Mul(value, hn::Zero(kF)); }

// Rounds four vectors that are `step` apart, and packs them into words of four bytes, each offset by 128. Word w of a
// rotation thus holds its values w, w + 16, w + 32 and w + 48, which needs no shuffle in either operand.
HWY_INLINE auto offset_bytes(const float* values, int64_t step, V factor) {
  // Adding 1.5 * 2^23 leaves the rounded value in the low byte, with zeros in the byte above it.
  const auto byte = [&](int64_t i) HWY_ATTR {
    return hn::BitCast(kU32, hn::MulAdd(hn::Load(kF, values + i * step), factor, splat(0x1.8p23F + 128)));
  };
  const auto low = hn::And(hn::Or(byte(0), hn::ShiftLeft<8>(byte(1))), hn::Set(kU32, 0xFFFF));
  return hn::Or3(low, hn::ShiftLeft<16>(byte(2)), hn::ShiftLeft<24>(byte(3)));
}

// Converts bytes from offset_bytes() to B's encoding, which keeps the offset on x86 and is signed on Arm.
template <class Words>
HWY_INLINE V as_words_of_b(Words offset) {
  return hn::BitCast(kF, kByteOffset == 128 ? offset : hn::Xor(offset, hn::Set(kU32, 0x80808080)));
}

// Rotates a block of consecutive values, and returns its largest magnitude. That is NaN if any value isn't
// finite, so that a product doesn't hide it.
HWY_INLINE float rotate_row(const float* values, int64_t count, float* rotated) {
  constexpr int kVectors = kRotated / kLanes;
  V peaks = hn::Zero(kF);
  V not_finite = hn::Zero(kF);
  const auto rotate = [&](const float* from, float* to) HWY_ATTR {
    V block[kVectors];
    unrolled<kVectors>([&](auto i) HWY_ATTR {
      block[i] = butterflies_in_lanes(hn::Mul(hn::LoadU(kF, from + i * kLanes), hn::Load(kF, &kSigns[i * kLanes])));
    });
    butterflies(block);
    unrolled<kVectors / 2>(
        [&](auto i) HWY_ATTR { peaks = hn::Max(peaks, hn::Max(hn::Abs(block[2 * i]), hn::Abs(block[2 * i + 1]))); });
    unrolled<kVectors>([&](auto i) HWY_ATTR { hn::Store(block[i], kF, to + i * kLanes); });
    not_finite = hn::Add(not_finite, nan_unless_finite(block[0]));
  };
  int64_t first = 0;
  for (; first + kRotated <= count; first += kRotated) {
    prefetch_values(values + first + kReadAhead, kRotated);
    rotate(values + first, rotated + first);
  }
  if (first < count) {
    std::fill(std::copy(values + first, values + count, rotated + first), rotated + first + kRotated, 0.0F);
    rotate(rotated + first, rotated + first);
  }
  return hn::ReduceMax(kF, peaks) + hn::GetLane(not_finite) + kLeastPeak;
}

// Writes one row of A from the values and the peak that rotate_row() produced.
HWY_INLINE RowScale int8_row(const float* rotated, int64_t count, float peak, float* words) {
  const V factor = splat(kLargestByte / peak);
  const hn::Repartition<uint8_t, Floats> bytes;
  const hn::Repartition<uint64_t, Floats> wide;
  auto total = hn::Zero(wide);
  int64_t first = 0;
  for (; first < count; first += kRotated, words += kWordsInRotation) {
    for (int64_t word = 0; word < kWordsInRotation; word += kLanes) {
      const auto offset = offset_bytes(rotated + first + word, kWordsInRotation, factor);
      total = hn::Add(total, hn::SumsOf8(hn::BitCast(bytes, offset)));
      hn::Store(hn::BitCast(kF, hn::Xor(offset, hn::Set(kU32, 0x80808080))), kF, words + word);
    }
  }
  const auto sum = static_cast<int32_t>(static_cast<int64_t>(hn::ReduceSum(wide, total)) - 128 * first);
  return {peak / kLargestByte, -sum * kByteOffset};
}

// Writes the words of a column of B whose values are consecutive, and returns its scale. `rotated` is scratch space.
HWY_INLINE float int8_column(const float* values, int64_t count, float* rotated, float* words) {
  const float peak = rotate_row(values, count, rotated);
  const V factor = splat(kLargestByte / peak);
  for (int64_t first = 0; first < count; first += kRotated, words += kWordsInRotation) {
    for (int64_t word = 0; word < kWordsInRotation; word += kLanes)
      hn::Store(as_words_of_b(offset_bytes(rotated + first + word, kWordsInRotation, factor)), kF, words + word);
  }
  return peak / (kLargestByte * kRotated);
}

// Rotates kRotated rows of a panel's left or right half in place, in two radix-8 passes. Raises `peaks` to each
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

// Writes the left or right half of a panel, from kLanes columns of floats [depth][kPanel], which it overwrites.
// `values` must have room for `depth` rounded up to a multiple of kRotated.
HWY_INLINE void int8_columns(float* values, int64_t depth, float* out) {
  const int64_t padded = round_up(depth, kRotated);
  for (int64_t k = depth; k < padded; ++k) hn::Store(hn::Zero(kF), kF, values + k * kPanel);
  V peaks = hn::Zero(kF);
  V not_finite = hn::Zero(kF);
  for (int64_t first = 0; first < padded; first += kRotated) {
    rotate_columns(values + first * kPanel, peaks);
    not_finite = hn::Add(not_finite, nan_unless_finite(hn::Load(kF, values + first * kPanel)));
  }
  peaks = hn::Add(hn::Add(peaks, not_finite), splat(kLeastPeak));
  hn::Store(hn::Div(peaks, splat(kLargestByte * kRotated)), kF, out);
  const V factor = hn::Div(splat(kLargestByte), peaks);
  for (int64_t first = 0; first < padded; first += kRotated) {
    for (int64_t word = 0; word < kWordsInRotation; ++word) {
      const auto bytes = offset_bytes(values + (first + word) * kPanel, kWordsInRotation * kPanel, factor);
      hn::Store(as_words_of_b(bytes), kF, out + (1 + first / 4 + word) * kPanel);
    }
  }
}

}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
