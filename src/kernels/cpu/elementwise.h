// Kernels of one pass and one formula.
#pragma once

#include "kernels/cpu/context.h"

namespace graft::kernels::cpu {

void add(const Context& context, ConstMatrix a, ConstMatrix b, Matrix sum);

// y = x * scale + shift, column by column. Either may be null.
void scale_columns(const Context& context, ConstMatrix x, const float* scale, const float* shift, Matrix y);

void column_sums(const Context& context, ConstMatrix x, float* sums);

// In one pass: d_x = d_y * scale, and d_scale = Σ over the rows of d_y * x, unless it is null.
void scale_columns_backward(const Context& context, ConstMatrix x, const float* scale, ConstMatrix d_y, Matrix d_x,
                            float* d_scale);

// It is its own backward pass.
void dropout(const Context& context, const Dropout& dropout, ConstMatrix x, Matrix y);

// Turns each pair (i, i + half) of the query and key heads in packed Q, K, V, and copies the rest. `turns` has each
// token's `half` cosines, then its sines. A `direction` of -1 turns back, which is the backward pass.
void rope(const Context& context, const Heads& heads, ConstMatrix turns, float direction, ConstMatrix x, Matrix y);

}  // namespace graft::kernels::cpu
