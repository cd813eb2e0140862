// The MLP's activation: y = f(x), or y = f(gate) * up when x is twice as wide as y and holds gate and up side by side.
#pragma once

#include "kernels/cpu/context.h"

namespace graft::kernels::cpu {

void activation_forward(const Context& context, Nonlinearity function, ConstMatrix x, Matrix y);
void activation_backward(const Context& context, Nonlinearity function, ConstMatrix x, ConstMatrix d_y, Matrix d_x);

}  // namespace graft::kernels::cpu
