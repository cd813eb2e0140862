#include "kernels/cpu/stored.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/stored.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors/widen-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {
namespace {

void square_rows(const Stored& matrix, int64_t begin, int64_t end, float* out) {
  constexpr int64_t kPiece = 1024;
  HWY_ALIGN float values[kPiece];
  with_reader(matrix, [&](auto reader) HWY_ATTR {
    for (int64_t i = begin; i < end; ++i) {
      out[i] = 0;
      for (int64_t j = 0; j < matrix.columns; j += kPiece) {
        const int64_t count = std::min(kPiece, matrix.columns - j);
        widen_into(reader, matrix.offset + i * matrix.stride + j, count, values);
        out[i] += dot(values, values, count);
      }
    }
  });
}

void quantize_blocks(const Stored& matrix, int64_t begin, int64_t end, uint8_t* codes, float* scales) {
  V midpoints[15];
  for (size_t i = 0; i < 15; ++i) midpoints[i] = splat((kNf4Codes[i] + kNf4Codes[i + 1]) / 2);
  for (int64_t block = begin; block < end; ++block) {
    const int64_t first = block * kNf4Block;
    const int64_t count = std::min(kNf4Block, matrix.rows * matrix.columns - first);
    HWY_ALIGN float values[kNf4Block] = {};
    with_reader(matrix, [&](auto reader) HWY_ATTR { widen_into(reader, matrix.offset + first, count, values); });

    V most = hn::Zero(kF);
    V not_finite = hn::Zero(kF);  // Max may drop a NaN; x * 0 keeps it.
    for (int64_t j = 0; j < kNf4Block; j += kLanes) {
      most = hn::Max(most, hn::Abs(hn::Load(kF, values + j)));
      not_finite = hn::MulAdd(hn::Load(kF, values + j), hn::Zero(kF), not_finite);
    }
    scales[block] = hn::ReduceMax(kF, most) + hn::ReduceSum(kF, not_finite);
    const V scale = splat(std::max(scales[block], 1e-38F));
    const V inverse = hn::Div(splat(1), scale);

    HWY_ALIGN int32_t nearest[kNf4Block];
    for (int64_t j = 0; j < kNf4Block; j += kLanes) {
      // bitsandbytes multiplies by the reciprocal, except in a short last block.
      const V value = hn::Load(kF, values + j);
      const V unit = count == kNf4Block ? hn::Mul(value, inverse) : hn::Div(value, scale);
      auto code = hn::Zero(kI32);
      HWY_UNROLL(15)
      for (const V midpoint : midpoints)
        code = hn::Sub(code, hn::VecFromMask(kI32, hn::RebindMask(kI32, hn::Gt(unit, midpoint))));
      hn::Store(code, kI32, nearest + j);
    }
    for (int64_t j = 0; j < count; j += 2)
      codes[(first + j) / 2] = static_cast<uint8_t>(nearest[j] << 4 | nearest[j + 1]);
  }
}

}  // namespace
}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::kernels::cpu {

HWY_EXPORT(square_rows);
HWY_EXPORT(quantize_blocks);

void row_squares(const Context& context, const Stored& matrix, float* out) {
  context.for_ranges(matrix.rows, matrix.columns,
                     [&](int64_t begin, int64_t end) { HWY_DYNAMIC_DISPATCH(square_rows)(matrix, begin, end, out); });
}

void quantize_nf4(const Context& context, const Stored& matrix, uint8_t* codes, float* scales) {
  context.for_ranges(ceil_div(matrix.rows * matrix.columns, kNf4Block), kNf4Block, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(quantize_blocks)(matrix, begin, end, codes, scales);
  });
}

}  // namespace graft::kernels::cpu
#endif
