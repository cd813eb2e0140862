// AdamW, and the sum of squares for gradient clipping. The clipping factor stays on the device between the two.
#pragma once

#include <cfloat>

#include "kernels/cuda/packs.h"

namespace graft::kernels::cuda::GRAFT_GRID {

inline constexpr int kFloatPack = kPackAlignment / sizeof(float);

// The step's constants, computed on the host in double precision.
struct AdamWFactors {
  explicit AdamWFactors(const AdamWStep& step)
      : gradient(step.gradient_scale),
        mean_rate(1 - step.beta1),
        variance_rate(1 - step.beta2),
        decay(1 - step.lr * step.weight_decay),
        rate(step.lr / (1 - std::pow(step.beta1, step.step))),
        deviation(1 / std::sqrt(1 - std::pow(step.beta2, step.step))),
        epsilon(step.epsilon) {}

  float gradient, mean_rate, variance_rate, decay, rate, deviation, epsilon;
};

template <int N>
struct AdamWKernel : Kernel {
  static GRAFT_DEVICE void run(const Thread& thread, Shared&, const AdamW& work, const AdamWFactors& factors) {
    const int64_t offset = offset_of<N>(thread);
    if (offset >= work.count) return;
    const float scale = work.gradient_scale != nullptr ? *work.gradient_scale : 1;
    const Floats<N> gradients = load<float, N>(work.gradients, offset);
    Floats<N> weights = load<float, N>(work.weights, offset);
    Floats<N> mean = load<float, N>(work.mean, offset);
    Floats<N> variance = load<float, N>(work.variance, offset);
    store<float>(work.gradients, offset, Floats<N>{});
    if (!(fabsf(scale) <= FLT_MAX)) return;
    for (int i = 0; i < N; ++i) {
      const float gradient = gradients[i] * (scale * factors.gradient);
      mean[i] += (gradient - mean[i]) * factors.mean_rate;
      variance[i] += (gradient * gradient - variance[i]) * factors.variance_rate;
      weights[i] = weights[i] * factors.decay -
                   factors.rate * mean[i] / (sqrtf(variance[i]) * factors.deviation + factors.epsilon);
    }
    store<float>(work.weights, offset, weights);
    store<float>(work.mean, offset, mean);
    store<float>(work.variance, offset, variance);
  }
};

// This sums in double precision, because the squares of gradients under a loss scale can overflow f32.
template <int N>
struct SumOfSquaresKernel : Kernel {
  using Shared = OfWarps<double>;

  static GRAFT_DEVICE void run(const Thread& thread, Shared& shared, const SumOfSquares& work) {
    double sum = 0;
    for (int64_t offset = offset_of<N>(thread); offset < work.count; offset += int64_t{work.parts} * kThreads * N) {
      const Floats<N> values = load<float, N>(work.values, offset);
      for (int i = 0; i < N; ++i) sum += static_cast<double>(values[i]) * values[i];
    }
    sum = across_threads(thread, shared, kThreads, sum, Plus());
    if (thread.index == 0) work.sums[thread.block_x] = sum;
  }
};

inline void adamw(Stream stream, const AdamW& work) {
  const AdamWFactors factors(work.step);
  if (pack_size({work.count}, {work.weights, work.gradients, work.mean, work.variance}) == 1)
    return launch<AdamWKernel<1>>(stream, grid_of_cells(work.count, 1), work, factors);
  launch<AdamWKernel<kFloatPack>>(stream, grid_of_cells(work.count, kFloatPack), work, factors);
}

inline void sum_of_squares(Stream stream, const SumOfSquares& work) {
  if (pack_size({work.count}, {work.values}) == 1) return launch<SumOfSquaresKernel<1>>(stream, {work.parts}, work);
  launch<SumOfSquaresKernel<kFloatPack>>(stream, {work.parts}, work);
}

}  // namespace graft::kernels::cuda::GRAFT_GRID
