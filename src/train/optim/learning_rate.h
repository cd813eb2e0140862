#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>

namespace graft::train {

// The schedules of transformers. Each warms up linearly from 0.
struct LearningRate {
  enum class Shape { kCosine, kLinear, kConstant, kInverseSqrt, kWarmupStableDecay };

  Shape shape = Shape::kCosine;
  double peak = 0;
  int64_t steps = 0;
  int64_t warmup_steps = 0;
  int64_t decay_steps = 0;  // The cosine tail of kWarmupStableDecay.
  double cycles = 0.5;      // Of kCosine.

  // The rate of the step that follows `done` steps.
  double after(int64_t done) const {
    const auto fraction = [](int64_t part, int64_t whole) {
      return static_cast<double>(std::max<int64_t>(part, 0)) / static_cast<double>(std::max<int64_t>(whole, 1));
    };
    const auto cosine = [](double progress) { return (1 + std::cos(std::numbers::pi * progress)) / 2; };
    if (done < warmup_steps) return peak * fraction(done, warmup_steps);
    switch (shape) {
      case Shape::kCosine:
        return peak * cosine(2 * cycles * fraction(done - warmup_steps, steps - warmup_steps));
      case Shape::kLinear:
        return peak * fraction(steps - done, steps - warmup_steps);
      case Shape::kInverseSqrt: {
        const int64_t timescale = warmup_steps > 0 ? warmup_steps : 10000;
        return peak / std::sqrt(fraction(done - warmup_steps + timescale, timescale));
      }
      case Shape::kWarmupStableDecay:
        return peak * cosine(fraction(done - (steps - decay_steps), decay_steps));
      case Shape::kConstant:
        break;
    }
    return peak;
  }
};

}  // namespace graft::train
