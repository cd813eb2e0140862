#pragma once

#include <span>

#include "kernels/cpu/context.h"

namespace graft::kernels::cpu {

struct AdamWState {
  float* weights;
  float* gradients;  // Zeroed once used.
  float* mean;
  float* variance;
  int64_t count;
};

void adamw(const Context& context, const AdamWStep& step, const AdamWState& state);

// Short runs are summed in single precision and the runs in double, so a billion terms lose nothing.
double sum_of_squares(const Context& context, std::span<const float> values);

}  // namespace graft::kernels::cpu
