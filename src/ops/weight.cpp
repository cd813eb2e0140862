#include "ops/weight.h"

#include <ATen/Parallel.h>
#include <ATen/ops/bucketize.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/stack.h>

#include <cmath>
#include <cstring>

#include "kernels/types.h"
#include "ops/upload.h"

namespace graft::ops {
namespace {

using kernels::RowEncoding;

Tensor midpoints(const Tensor& sorted) { return (sorted.slice(0, 0, -1) + sorted.slice(0, 1)) / 2; }

// 0, 1 and, for i = 0..6, ±10^(i - 6) times the midpoints of 2^i equal parts of [0.1, 1].
Tensor scale_codes() {
  std::vector<Tensor> parts = {at::arange(2, at::kFloat)};
  for (int i = 0; i <= 6; ++i) {
    const Tensor values = midpoints(at::linspace(0.1, 1, (1 << i) + 1, at::kFloat)) * std::pow(10.0, i - 6);
    parts.insert(parts.end(), {values, -values});
  }
  return std::get<0>(at::cat(parts).sort());
}

// Looks up each byte's two codes, and returns their values in the order `first`, `second`.
Tensor values_of_nibbles(const std::array<float, 16>& code_values, const Tensor& first, const Tensor& second) {
  const Tensor table = upload(at::tensor(at::ArrayRef<float>(code_values)), first.device());
  return table.index_select(0, at::stack({first, second}, -1).flatten().to(at::kInt));
}

Tensor expand_nf4(const Weight& weight) {
  const int64_t count = weight.out * weight.in;
  const Tensor& codes = weight.values;
  const Tensor values = values_of_nibbles(*weight.code_values, codes.bitwise_right_shift(4), codes.bitwise_and(15));
  const Tensor scales = weight.scales.repeat_interleave(kernels::kNf4Block);
  return (values.slice(0, 0, count) * scales.slice(0, 0, count)).view({weight.out, weight.in});
}

// Returns f32 [rows, columns], with the columns in their stored order.
Tensor expand_stored_rows(const RowEncoding& encoding, const Tensor& bytes, const Tensor& scales, int64_t columns) {
  const int64_t rows = bytes.size(0);
  if (encoding.kind == RowEncoding::Kind::kFp8) {
    const Tensor spread = scales.repeat_interleave(encoding.block_values, 1).slice(1, 0, columns);
    return bytes.view(at::kFloat8_e4m3fn).to(at::kFloat).mul_(spread);
  }
  if (encoding.kind == RowEncoding::Kind::kMxfp4) {
    return values_of_nibbles(kernels::kMxfp4Codes, bytes.bitwise_and(15), bytes.bitwise_right_shift(4))
        .view({rows, scales.size(1), kernels::kMxfp4Block})
        .mul_((scales.to(at::kFloat) - 127).exp2().unsqueeze(2))
        .view({rows, columns});
  }
  Tensor values = at::empty({rows, columns}, at::kFloat);
  const uint8_t* from = bytes.const_data_ptr<uint8_t>();
  auto* to = values.mutable_data_ptr<float>();
  at::parallel_for(0, rows, 16, [&, stride = bytes.stride(0)](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      encoding.expand_blocks(from + row * stride, to + row * columns, columns);
  });
  return values;
}

Tensor expand_rows(const RowEncoding& encoding, const Tensor& bytes, const Tensor& scales, int64_t columns) {
  Tensor stored = expand_stored_rows(encoding, bytes, scales, columns);
  if (encoding.stored_runs.empty()) return stored;
  const Tensor runs = stored.unflatten(1, {std::ssize(encoding.stored_runs), -1});
  return runs.index_select(1, upload(at::tensor(encoding.stored_runs), stored.device())).flatten(1);
}

// Returns some rows of an interleaved weight, each in one stretch.
Tensor gathered_rows(const Weight& weight, const Tensor& indices) {
  const RowEncoding& encoding = *weight.encoding;
  const Tensor wanted = indices.to(at::kLong).contiguous();
  const int64_t row_bytes = weight.values.size(1);
  Tensor rows = at::empty({wanted.numel(), row_bytes}, at::kByte);
  const uint8_t* from = weight.values.const_data_ptr<uint8_t>();
  at::parallel_for(0, wanted.numel(), kernels::kPanelRows, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = wanted.const_data_ptr<int64_t>()[i];
      TORCH_INTERNAL_ASSERT(row >= 0 && row < weight.stored_rows());
      uint8_t* to = rows.mutable_data_ptr<uint8_t>() + i * row_bytes;
      encoding.for_each_piece(
          row, row_bytes, 0, row_bytes / encoding.block_bytes,
          [&](int64_t at, int64_t place, size_t size) { std::memcpy(to + at, from + place, size); });
    }
  });
  return rows;
}

}  // namespace

bool Weight::can_interleave() const {
  return is_ggml() && !is_interleaved() && encoding->ggml_type != RowEncoding::GgmlType::kOther &&
         encoding->stored_runs.empty() && stored_rows() % kernels::kPanelRows == 0;
}

Weight Weight::interleaved(const Tensor& room) const {
  RowEncoding changed = *encoding;
  changed.is_interleaved = true;
  const int64_t row_bytes = values.size(1);
  uint8_t* to = room.mutable_data_ptr<uint8_t>();
  at::parallel_for(0, stored_rows(), kernels::kPanelRows, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const uint8_t* from = values.const_data_ptr<uint8_t>() + row * values.stride(0);
      changed.for_each_piece(row, row_bytes, 0, row_bytes / changed.block_bytes,
                             [&](int64_t at, int64_t place, size_t size) { std::memcpy(to + place, from + at, size); });
    }
  });
  return {room, {}, out, in, transposed, code_values, std::make_shared<const RowEncoding>(std::move(changed))};
}

Tensor Weight::dense() const {
  if (is_interleaved()) return rows_at(at::arange(stored_rows()));
  if (encoding) return expand_rows(*encoding, values, scales, stored_columns());
  return is_nf4() ? expand_nf4(*this) : values;
}

Tensor Weight::rows_at(const Tensor& indices) const {
  const Tensor rows = is_interleaved() ? gathered_rows(*this, indices) : values.index_select(0, indices);
  if (!encoding) return rows.to(at::kFloat);
  return expand_rows(*encoding, rows, scales.defined() ? scales.index_select(0, indices) : scales, stored_columns());
}

Tensor double_quantized(const Tensor& scales) {
  constexpr int64_t kGroup = 256;
  const int64_t count = scales.numel();
  const Tensor mean = scales.mean();
  const Tensor groups =
      at::constant_pad_nd(scales - mean, {0, kernels::round_up(count, kGroup) - count}).view({-1, kGroup});
  const Tensor largest = groups.abs().amax(1, true);
  Tensor unit = (groups * largest.clamp_min(1e-38).reciprocal()).clamp(-1, 1);
  // On a CPU, bitsandbytes finds the code in a table of 65,536 points, which moves one scale in 700 by a step.
  if (scales.is_cpu()) unit = ((unit + 1) * 0.5 * 65535 + 0.5).floor() * 2 / 65535 - 1;
  const Tensor codes = upload(scale_codes(), scales.device());
  return (codes.take(at::bucketize(unit, midpoints(codes))) * largest + mean).flatten().slice(0, 0, count);
}

}  // namespace graft::ops
