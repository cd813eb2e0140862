// Mamba-2's state-space scan: see ops::Backend::state_space.
#pragma once

#include <span>

#include "kernels/cpu/context.h"
#include "kernels/recurrent.h"

namespace graft::kernels::cpu {

struct StateSpace {
  RecurrentHeads heads;
  ConstMatrix x_b_c;      // [tokens, packed width]
  ConstMatrix log_decay;  // [tokens, value heads]
  ConstMatrix step;       // [tokens, value heads]
  const float* skip;      // [value heads]
  std::span<const Segment> segments;
};

// `out` is [tokens, value width]. If `states` is empty, each segment starts from a zero state. Otherwise it has a
// pointer for each segment, to [value heads, key size, value size] values that it starts from and that are then
// updated.
void state_space_forward(const Context& context, const StateSpace& scan, std::span<float* const> states, Matrix out);

struct StateSpaceGradients {
  Matrix x_b_c, log_decay, step;
};

// The segments must have started from zero states.
void state_space_backward(const Context& context, const StateSpace& scan, ConstMatrix d_out,
                          const StateSpaceGradients& gradients);

}  // namespace graft::kernels::cpu
