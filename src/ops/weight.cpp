#include "ops/weight.h"

#include <ATen/ops/bucketize.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/stack.h>

#include <cmath>

#include "kernels/types.h"
#include "ops/upload.h"

namespace graft::ops {
namespace {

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

}  // namespace

Tensor Weight::expanded() const {
  if (!is_nf4()) return (transposed ? values.t() : values).to(at::kFloat);
  const Tensor codes = at::stack({values.bitwise_right_shift(4), values.bitwise_and(15)}, 1).flatten().to(at::kLong);
  const Tensor table = upload(at::tensor(at::ArrayRef<float>(*code_values)), values.device());
  const Tensor spread = scales.repeat_interleave(kernels::kNf4Block);
  return (table.index_select(0, codes.slice(0, 0, out * in)) * spread.slice(0, 0, out * in)).view({out, in});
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
