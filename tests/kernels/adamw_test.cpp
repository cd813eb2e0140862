#include "kernels/cpu/adamw.h"

#include <cmath>

#include "kernels/support.h"

namespace graft::kernels::cpu {
namespace {

using Optimizer = Kernels;
GRAFT_ON_EVERY_TARGET(Optimizer);

TEST_P(Optimizer, AdamWFollowsItsFormulaForSeveralSteps) {
  for (const int64_t count : {1, 37, 33'001}) {  // The last count is split into two tasks.
    Floats weights = random(1, count), mean = random(1, count, 0), variance = random(1, count, 0);
    Exact exact_weights = weights.exact(), exact_mean(1, count), exact_variance(1, count);
    for (int64_t number = 1; number <= 3; ++number) {
      // Each setting is large enough that a result would be out of tolerance without it.
      const AdamWStep step{
          .lr = 0.1, .weight_decay = 0.2, .step = number, .gradient_scale = 0.5, .beta2 = 0.95, .epsilon = 0.01};
      Floats gradients = random(1, count);
      if (count > 1) gradients(0, 1) = 0;  // Without epsilon, this element would be 0 / 0.
      const double mean_bias = 1 - std::pow(step.beta1, number), variance_bias = 1 - std::pow(step.beta2, number);
      for (int64_t i = 0; i < count; ++i) {
        const double gradient = gradients(0, i) * step.gradient_scale;
        const double m = exact_mean(0, i) = step.beta1 * exact_mean(0, i) + (1 - step.beta1) * gradient;
        const double v = exact_variance(0, i) =
            step.beta2 * exact_variance(0, i) + (1 - step.beta2) * gradient * gradient;
        exact_weights(0, i) *= 1 - step.lr * step.weight_decay;
        exact_weights(0, i) -= step.lr * m / mean_bias / (std::sqrt(v / variance_bias) + step.epsilon);
      }
      adamw(on_threads(2), step, {weights.data(), gradients.data(), mean.data(), variance.data(), count});
      EXPECT_TRUE(is_close(gradients, Exact(1, count), 0));
    }
    EXPECT_TRUE(is_close(weights, exact_weights, 1e-6));
    EXPECT_TRUE(is_close(mean, exact_mean, 1e-7));
    EXPECT_TRUE(is_close(variance, exact_variance, 1e-7));
  }
}

TEST_P(Optimizer, SumOfSquares) {
  for (const size_t count : {0, 1, 45, 4096, 40'003}) {
    Floats values = random(1, count);
    double expected = 0;
    for (const double value : values.exact().values) expected += value * value;
    EXPECT_NEAR(sum_of_squares(on_threads(2), {values.data(), count}), expected, 1e-6 * expected);
  }
}

}  // namespace
}  // namespace graft::kernels::cpu
