// Expands stretches of a matrix that is packed in a RowEncoding.
#include <cmath>
#include <cstring>

#include "kernels/cpu/stored.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/row_encodings.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors/widen-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kMostBlockValues = 256;

// Returns kLanes bytes, one in each lane.
HWY_INLINE auto load_bytes(const uint8_t* bytes) {
  return hn::PromoteTo(kU32, hn::LoadU(hn::Rebind<uint8_t, Floats>(), bytes));
}

// Writes the values [column, column + count) of a row. expand(index, out) writes the whole of one group of `size`
// values. A group that is wanted only in part goes through a buffer.
template <class Expand>
HWY_INLINE void expand_groups(int64_t size, int64_t column, int64_t count, float* out, const Expand& expand) {
  for (int64_t index = column / size, skipped = column % size; count > 0; ++index, skipped = 0) {
    const int64_t taken = std::min(count, size - skipped);
    if (taken == size) {
      expand(index, out);
    } else {
      HWY_ALIGN float whole[kMostBlockValues];
      expand(index, whole);
      std::copy_n(whole + skipped, taken, out);
    }
    out += taken;
    count -= taken;
  }
}

// An E4M3 number with its bits moved to their places in an f16 has 1/256 of its value, even if it is subnormal.
void expand_fp8(const uint8_t* codes, int64_t count, float scale, float* out) {
  const hn::Rebind<uint8_t, Floats> bytes;
  const hn::Rebind<uint16_t, Floats> words;
  for (int64_t at = 0; at < count; at += kLanes) {
    const int64_t lanes = std::min(kLanes, count - at);
    const auto code = hn::PromoteTo(words, hn::LoadN(bytes, codes + at, lanes));
    const auto sign = hn::And(code, hn::Set(words, 0x80));
    const auto half = hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), hn::ShiftLeft<7>(hn::Add(code, sign)));
    hn::StoreN(hn::Mul(hn::PromoteTo(kF, half), splat(256 * scale)), kF, out + at, lanes);
  }
}

void expand_mxfp4(const uint8_t* codes, uint8_t exponent, float* out) {
  const V scale = splat(hwy::BitCastScalar<float>(exponent == 0 ? 1U << 22 : uint32_t{exponent} << 23));
  for (int64_t at = 0; at < kMxfp4Block / 2; at += kLanes) {
    const auto pairs = load_bytes(codes + at);
    hn::StoreInterleaved2(hn::Mul(nf4_values(kMxfp4Codes.data(), pairs), scale),
                          hn::Mul(nf4_values(kMxfp4Codes.data(), hn::ShiftRight<4>(pairs)), scale), kF, out + 2 * at);
  }
}

// Each of the next functions expands one group of 32 values of a block of ggml's.
constexpr int64_t kGgmlGroup = 32;

HWY_INLINE float half_at(const uint8_t* bytes) {
  hwy::float16_t half;
  hwy::CopyBytes<2>(bytes, &half);
  return hwy::F32FromF16(half);
}

// Returns `width` bits from each of kLanes bytes.
HWY_INLINE auto bits_of(const uint8_t* bytes, int64_t shift, uint32_t width) {
  return hn::And(hn::ShiftRightSame(load_bytes(bytes), static_cast<int>(shift)), hn::Set(kU32, (1U << width) - 1));
}

template <class Codes>
HWY_INLINE V as_floats(Codes codes) {
  return hn::ConvertTo(kF, hn::BitCast(hn::RebindToSigned<Floats>(), codes));
}

// An f16 scale, and then 32 signed bytes.
HWY_INLINE void expand_q8_0(const uint8_t* block, int64_t /*group*/, float* out) {
  const V scale = splat(half_at(block));
  for (int64_t at = 0; at < kGgmlGroup; at += kLanes) {
    const auto codes = hn::LoadU(hn::Rebind<int8_t, Floats>(), reinterpret_cast<const int8_t*>(block) + 2 + at);
    hn::StoreU(hn::Mul(as_floats(hn::PromoteTo(hn::RebindToSigned<Floats>(), codes)), scale), kF, out + at);
  }
}

// Two f16s, d and dmin; 12 bytes with a 6-bit s and m for each group; in Q5_K, 32 bytes of fifth bits; and then the
// nibbles, of which two groups share each 32 bytes. A value is d s q - dmin m.
template <bool kHasFifthBit>
HWY_INLINE void expand_q4_k(const uint8_t* block, int64_t group, float* out) {
  const uint8_t* packed = block + 4 + group % 4;
  const int s = group < 4 ? packed[0] & 63 : (packed[8] & 15) | (packed[0] >> 6) << 4;
  const int m = group < 4 ? packed[4] & 63 : (packed[8] >> 4) | (packed[4] >> 6) << 4;
  const V scale = splat(half_at(block) * static_cast<float>(s)),
          least = splat(half_at(block + 2) * static_cast<float>(m));
  const uint8_t* nibbles = block + (kHasFifthBit ? 48 : 16) + group / 2 * kGgmlGroup;
  for (int64_t at = 0; at < kGgmlGroup; at += kLanes) {
    auto codes = bits_of(nibbles + at, group % 2 * 4, 4);
    if constexpr (kHasFifthBit) codes = hn::Or(codes, hn::ShiftLeft<4>(bits_of(block + 16 + at, group, 1)));
    hn::StoreU(hn::MulSub(as_floats(codes), scale, least), kF, out + at);
  }
}

// 128 bytes of low nibbles, 64 bytes of high pairs of bits, a signed byte s for each 16 values, and an f16 d. Each half
// of the block has half of each. A value is d s (q - 32).
HWY_INLINE void expand_q6_k(const uint8_t* block, int64_t group, float* out) {
  const uint8_t* low = block + group / 4 * 64 + group % 2 * kGgmlGroup;
  const uint8_t* high = block + 128 + group / 4 * kGgmlGroup;
  const float d = half_at(block + 208);
  for (int64_t at = 0; at < kGgmlGroup; at += kLanes) {
    const auto codes =
        hn::Or(bits_of(low + at, group % 4 / 2 * 4, 4), hn::ShiftLeft<4>(bits_of(high + at, group % 4 * 2, 2)));
    const float scale = d * static_cast<float>(static_cast<int8_t>(block[192 + 2 * group + at / 16]));
    hn::StoreU(hn::Mul(hn::Sub(as_floats(codes), splat(32)), splat(scale)), kF, out + at);
  }
}

void expand_ggml(const RowEncoding& encoding, const uint8_t* row, int64_t column, int64_t count, float* out) {
  const auto by_groups = [&](auto groups_in_block, const auto& expand) HWY_ATTR {
    expand_groups(kGgmlGroup, column, count, out, [&](int64_t group, float* into) HWY_ATTR {
      const auto index = static_cast<uint64_t>(group);
      expand(row + index / groups_in_block * encoding.block_bytes, index % groups_in_block, into);
    });
  };
  constexpr std::integral_constant<uint64_t, 1> kOne;
  constexpr std::integral_constant<uint64_t, 8> kEight;
  switch (encoding.ggml_type) {
    case RowEncoding::GgmlType::kQ8_0:
      return by_groups(kOne, [](auto... arguments) HWY_ATTR { expand_q8_0(arguments...); });
    case RowEncoding::GgmlType::kQ4_K:
      return by_groups(kEight, [](auto... arguments) HWY_ATTR { expand_q4_k<false>(arguments...); });
    case RowEncoding::GgmlType::kQ5_K:
      return by_groups(kEight, [](auto... arguments) HWY_ATTR { expand_q4_k<true>(arguments...); });
    case RowEncoding::GgmlType::kQ6_K:
      return by_groups(kEight, [](auto... arguments) HWY_ATTR { expand_q6_k(arguments...); });
    default:
      return expand_groups(encoding.block_values, column, count, out, [&](int64_t block, float* into) {
        encoding.expand_blocks(row + block * encoding.block_bytes, into, encoding.block_values);
      });
  }
}

// Gathers each block of an interleaved row before expanding it.
void expand_interleaved(const Stored& matrix, int64_t row, int64_t column, int64_t count, float* out) {
  const RowEncoding& encoding = *matrix.encoding;
  const auto* bytes = static_cast<const uint8_t*>(matrix.data);
  expand_groups(encoding.block_values, column, count, out, [&](int64_t index, float* into) HWY_ATTR {
    HWY_ALIGN uint8_t block[kMostBlockValues];
    encoding.for_each_piece(
        row, encoding.byte_of(matrix.stride), index, 1,
        [&](int64_t at, int64_t place, size_t size) { std::memcpy(block + at, bytes + place, size); });
    expand_ggml(encoding, block, 0, encoding.block_values, into);
  });
}

// Expands consecutive stored values of one row.
void expand_stored(const Stored& matrix, int64_t row, int64_t column, int64_t count, float* out) {
  const RowEncoding& encoding = *matrix.encoding;
  const int64_t size = encoding.block_values;
  const uint8_t* bytes = static_cast<const uint8_t*>(matrix.data) + encoding.byte_of(row * matrix.stride);
  const int64_t first_scale = row * ceil_div(matrix.stride, size);
  switch (encoding.kind) {
    case RowEncoding::Kind::kFp8:
      for (int64_t at = column, end = 0; at < column + count; at = end) {
        end = std::min(column + count, (at / size + 1) * size);
        const float scale = static_cast<const float*>(matrix.scales)[first_scale + at / size];
        expand_fp8(bytes + at, end - at, scale, out + at - column);
      }
      return;
    case RowEncoding::Kind::kMxfp4:
      return expand_groups(kMxfp4Block, column, count, out, [&](int64_t block, float* into) HWY_ATTR {
        const uint8_t exponent = static_cast<const uint8_t*>(matrix.scales)[first_scale + block];
        expand_mxfp4(bytes + block * kMxfp4Block / 2, exponent, into);
      });
    case RowEncoding::Kind::kGgml:
      if (encoding.is_interleaved) return expand_interleaved(matrix, row, column, count, out);
      return expand_ggml(encoding, bytes, column, count, out);
  }
}

void expand_row_stretch(const Stored& matrix, int64_t first, int64_t count, float* out) {
  const int64_t row = first / matrix.stride;
  const int64_t column = first - row * matrix.stride;
  const std::vector<int64_t>& stored_runs = matrix.encoding->stored_runs;
  if (stored_runs.empty()) return expand_stored(matrix, row, column, count, out);
  const int64_t run = matrix.stride / std::ssize(stored_runs);
  for (int64_t at = column, end = 0; at < column + count; at = end) {
    end = std::min(column + count, (at / run + 1) * run);
    expand_stored(matrix, row, stored_runs[at / run] * run + at % run, end - at, out + at - column);
  }
}

}  // namespace
}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::kernels::cpu {

HWY_EXPORT(expand_row_stretch);

void expand_stretch(const Stored& matrix, int64_t first, int64_t count, float* out) {
  HWY_DYNAMIC_DISPATCH(expand_row_stretch)(matrix, first, count, out);
}

}  // namespace graft::kernels::cpu
#endif
