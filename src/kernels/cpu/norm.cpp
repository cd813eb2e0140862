#include "kernels/cpu/norm.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/norm.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {
namespace {

// x̂ = (x - mean) * inverse_deviation
struct Statistics {
  float mean;
  float inverse_deviation;

  HWY_INLINE V normalize(V x) const { return hn::Mul(hn::Sub(x, splat(mean)), splat(inverse_deviation)); }
};

HWY_INLINE Statistics statistics(const Norm& norm, const float* x, int64_t width) {
  const auto count = static_cast<float>(width);
  const float mean =
      norm.kind == NormKind::kRms ? 0 : sum_over(width, [&](auto lanes) HWY_ATTR { return lanes.load(x); }) / count;
  const float squares = sum_over(width, [&](auto lanes) HWY_ATTR {
    const V centered = hn::Sub(lanes.load(x), splat(mean));
    return hn::Mul(centered, centered);
  });
  return {mean, 1 / std::sqrt(squares / count + norm.epsilon)};
}

void normalize_rows(const Norm& norm, ConstMatrix x, Matrix y) {
  const float* gain = norm.gain;
  for (int64_t t = 0; t < x.rows; ++t) {
    const StreamedRow in(x, t);
    const StreamedRow out(y, t);
    const Statistics row = statistics(norm, in.data, x.columns);
    for_lanes(x.columns,
              [=](auto lanes) HWY_ATTR { lanes.store(hn::Mul(row.normalize(lanes.load(in)), lanes.load(gain)), out); });
    if (norm.bias != nullptr) add_into(norm.bias, 1, x.columns, out.data);
  }
}

// With g = d_y * gain: d_x = (g - mean(g) - x̂ * mean(g * x̂)) / deviation. RMSNorm has no mean(g).
void normalize_rows_backward(const Norm& norm, ConstMatrix x, ConstMatrix d_y, Matrix d_x, float* d_gain) {
  const int64_t width = x.columns;
  const auto count = static_cast<float>(width);
  const float* gain = norm.gain;

  for (int64_t t = 0; t < x.rows; ++t) {
    const StreamedRow in(x, t), d_out(d_y, t);
    const StreamedRow d_in(d_x, t);
    const Statistics row = statistics(norm, in.data, width);
    const auto x_hat = [=](auto lanes) HWY_ATTR { return row.normalize(lanes.load(in)); };
    const auto g = [=](auto lanes) HWY_ATTR { return hn::Mul(lanes.load(d_out), lanes.load(gain)); };
    const V mean = splat(norm.kind == NormKind::kRms ? 0 : sum_over(width, g) / count);
    const V mean_g_x =
        splat(sum_over(width, [=](auto lanes) HWY_ATTR { return hn::Mul(g(lanes), x_hat(lanes)); }) / count);
    for_lanes(width, [=](auto lanes) HWY_ATTR {
      lanes.store(hn::Mul(hn::NegMulAdd(x_hat(lanes), mean_g_x, hn::Sub(g(lanes), mean)), splat(row.inverse_deviation)),
                  d_in);
      if (d_gain != nullptr) lanes.store(hn::MulAdd(lanes.load(d_out), x_hat(lanes), lanes.load(d_gain)), d_gain);
    });
  }
}

}  // namespace
}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::kernels::cpu {

HWY_EXPORT(normalize_rows);
HWY_EXPORT(normalize_rows_backward);

void norm_forward(const Context& context, const Norm& norm, ConstMatrix x, Matrix y) {
  context.for_ranges(x.rows, x.columns, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(normalize_rows)(norm, x.slice_rows(begin, end - begin), y.slice_rows(begin, end - begin));
  });
}

void norm_backward(const Context& context, const Norm& norm, ConstMatrix x, ConstMatrix d_y, Matrix d_x,
                   float* d_gain) {
  context.sum_over_ranges(x.rows, x.columns, d_gain, [&](int64_t begin, int64_t end, float* sums) {
    const int64_t rows = end - begin;
    HWY_DYNAMIC_DISPATCH(normalize_rows_backward)(norm, x.slice_rows(begin, rows), d_y.slice_rows(begin, rows),
                                                  d_x.slice_rows(begin, rows), sums);
  });
}

}  // namespace graft::kernels::cpu
#endif
