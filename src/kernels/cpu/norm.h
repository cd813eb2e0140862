// RMSNorm and LayerNorm. The backward pass recomputes the mean and deviation, which is cheaper than storing them.
#pragma once

#include "kernels/cpu/context.h"

namespace graft::kernels::cpu {

struct Norm {
  NormKind kind = NormKind::kRms;
  const float* gain = nullptr;
  const float* bias = nullptr;  // May be null.
  float epsilon = 0;
};

void norm_forward(const Context& context, const Norm& norm, ConstMatrix x, Matrix y);
// `d_gain` may be null. The bias's gradient is column_sums(d_y).
void norm_backward(const Context& context, const Norm& norm, ConstMatrix x, ConstMatrix d_y, Matrix d_x, float* d_gain);

}  // namespace graft::kernels::cpu
