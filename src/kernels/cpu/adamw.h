// The optimiser's kernels, over flat buffers: the AdamW update, and the sum of squares for the gradient's norm.
#pragma once

#include <span>

#include "kernels/cpu/context.h"

namespace graft::kernels::cpu {

struct AdamWState {
  float* weights;
  float* gradients;  // The update sets these to zero.
  float* mean;
  float* variance;
  int64_t count;
};

void adamw(const Context& context, const AdamWStep& step, const AdamWState& state);

// Sums runs of 4096 values in single precision and adds the runs in double, so it stays accurate over a billion terms.
double sum_of_squares(const Context& context, std::span<const float> values);

}  // namespace graft::kernels::cpu
