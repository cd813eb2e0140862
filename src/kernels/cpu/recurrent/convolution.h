// A causal depthwise convolution along each segment: see ops::Backend::causal_convolution.
#pragma once

#include <span>

#include "kernels/cpu/context.h"
#include "kernels/recurrent.h"

namespace graft::kernels::cpu {

struct Convolution {
  ConstMatrix weight;  // [taps, channels]. The last tap is for the current token.
  std::span<const Segment> segments;
};

// If `histories` is empty, zeros come before each segment. Otherwise it has a pointer for each segment, to the
// [taps - 1, channels] inputs that came before it, which are then updated.
void convolution_forward(const Context& context, const Convolution& convolution, ConstMatrix x,
                         std::span<float* const> histories, Matrix y);

// `d_weight` is [taps, channels], or null.
void convolution_backward(const Context& context, const Convolution& convolution, ConstMatrix x, ConstMatrix d_y,
                          Matrix d_x, float* d_weight);

}  // namespace graft::kernels::cpu
