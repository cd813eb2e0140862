#include "model/rope_table.h"

#include <ATen/ops/pow.h>

#include <cmath>
#include <numbers>

#include "ops/upload.h"

namespace graft::model {
namespace {

constexpr double kTwoPi = 2 * std::numbers::pi;

// For each frequency, how far it is interpolated: 0 keeps it, and 1 divides it by the factor.
Tensor yarn_ramp(const Rope& rope, const Rope::Yarn& yarn) {
  const auto size = static_cast<double>(rope.size);
  const auto index_with = [&](double rotations) {
    return size * std::log(static_cast<double>(rope.original_positions) / (rotations * kTwoPi)) /
           (2 * std::log(rope.base));
  };
  const double fast = index_with(yarn.beta_fast);
  const double slow = index_with(yarn.beta_slow);
  const double first = std::max(yarn.truncate ? std::floor(fast) : fast, 0.0);
  const double last = std::min(yarn.truncate ? std::ceil(slow) : slow, size - 1);
  return ((at::arange(rope.size / 2, at::kFloat) - first) / (last == first ? 0.001 : last - first)).clamp(0, 1);
}

}  // namespace

Tensor rope_frequencies(const Rope& rope, bool long_row) {
  const Tensor periods = at::pow(rope.base, at::arange(0, rope.size, 2, at::kFloat) / rope.size);
  Tensor frequencies = periods.reciprocal();
  if (const auto* linear = std::get_if<Rope::Linear>(&rope.scaling)) return frequencies / linear->factor;
  if (const auto* proportional = std::get_if<Rope::Proportional>(&rope.scaling)) {
    frequencies.slice(0, proportional->pairs).zero_();
    return frequencies / proportional->factor;
  }
  if (const auto* llama3 = std::get_if<Rope::Llama3>(&rope.scaling)) {
    const auto [factor, low, high] = *llama3;
    const Tensor rotations = static_cast<double>(rope.original_positions) / (kTwoPi / frequencies);
    const Tensor kept = ((rotations - low) / (high - low)).clamp(0, 1);
    return (1 - kept) * frequencies / factor + kept * frequencies;
  }
  if (const auto* yarn = std::get_if<Rope::Yarn>(&rope.scaling)) {
    const Tensor kept = 1 - yarn_ramp(rope, *yarn);
    return (1 - kept) * (periods * yarn->factor).reciprocal() + kept * frequencies;
  }
  if (const auto* factors = std::get_if<Rope::LongRope>(&rope.scaling))
    return (at::tensor(long_row ? factors->long_factors : factors->short_factors) * periods).reciprocal();
  return frequencies;
}

Tensor rope_table(const Rope& rope, const Tensor& positions, const Tensor& row_lengths) {
  const auto for_rows = [&](bool long_row) {
    return ops::upload(rope_frequencies(rope, long_row), positions.device());
  };
  Tensor frequencies = for_rows(false);
  if (rope.depends_on_length())
    frequencies = for_rows(true).where(row_lengths.gt(rope.original_positions).unsqueeze(1), frequencies);
  const Tensor angles = positions.to(at::kFloat).unsqueeze(1) * frequencies;
  return at::cat({angles.cos(), angles.sin()}, 1).mul_(rope.amplitude);
}

}  // namespace graft::model
