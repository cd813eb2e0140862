// Expands stretches of a matrix that is packed in a RowEncoding.
#include <cmath>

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
      return expand_groups(size, column, count, out, [&](int64_t block, float* into) {
        encoding.expand_blocks(bytes + block * encoding.block_bytes, into, size);
      });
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
