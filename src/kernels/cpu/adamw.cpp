#include "kernels/cpu/adamw.h"

#include <cmath>
#include <numeric>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/adamw.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {
namespace {

void update_range(const AdamWStep& step, const AdamWState& state, int64_t begin, int64_t end) {
  const auto constant = [](double value) HWY_ATTR { return splat(static_cast<float>(value)); };
  const V gradient_scale = constant(step.gradient_scale);
  const V decay = constant(1 - step.lr * step.weight_decay);
  const V mean_rate = constant(1 - step.beta1);
  const V beta2 = constant(step.beta2);
  const V variance_rate = constant(1 - step.beta2);
  const V step_size = constant(step.lr / (1 - std::pow(step.beta1, step.step)));
  const V correction = constant(1 / std::sqrt(1 - std::pow(step.beta2, step.step)));
  const V epsilon = constant(step.epsilon);
  float* weights = state.weights + begin;
  float* gradients = state.gradients + begin;
  float* means = state.mean + begin;
  float* variances = state.variance + begin;
  for_lanes(end - begin, [&](auto lanes) HWY_ATTR {
    const V gradient = hn::Mul(lanes.load(gradients), gradient_scale);
    const V mean = hn::MulAdd(hn::Sub(gradient, lanes.load(means)), mean_rate, lanes.load(means));
    const V variance = hn::MulAdd(hn::Mul(gradient, variance_rate), gradient, hn::Mul(lanes.load(variances), beta2));
    const V direction = hn::Div(mean, hn::MulAdd(hn::Sqrt(variance), correction, epsilon));
    lanes.store(hn::NegMulAdd(step_size, direction, hn::Mul(lanes.load(weights), decay)), weights);
    lanes.store(mean, means);
    lanes.store(variance, variances);
    lanes.store(hn::Zero(kF), gradients);
  });
}

float square_run(const float* values, int64_t count) { return dot(values, values, count); }

}  // namespace
}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::kernels::cpu {

HWY_EXPORT(update_range);
HWY_EXPORT(square_run);

void adamw(const Context& context, const AdamWStep& step, const AdamWState& state) {
  context.for_ranges(state.count, 1,
                     [&](int64_t begin, int64_t end) { HWY_DYNAMIC_DISPATCH(update_range)(step, state, begin, end); });
}

double sum_of_squares(const Context& context, std::span<const float> values) {
  constexpr int64_t kRun = 4096;
  std::vector<float> runs(ceil_div(std::ssize(values), kRun));
  context.for_ranges(std::ssize(runs), kRun, [&](int64_t begin, int64_t end) {
    for (int64_t run = begin; run < end; ++run) {
      runs[run] =
          HWY_DYNAMIC_DISPATCH(square_run)(&values[run * kRun], std::min(kRun, std::ssize(values) - run * kRun));
    }
  });
  return std::accumulate(runs.begin(), runs.end(), 0.0);
}

}  // namespace graft::kernels::cpu
#endif
