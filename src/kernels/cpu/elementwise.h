// Kernels that make one pass over their input: sums, per-column scales, dropout and RoPE.
#pragma once

#include "kernels/cpu/context.h"

namespace graft::kernels::cpu {

void add(const Context& context, ConstMatrix a, ConstMatrix b, Matrix sum);

// sum += xᵀ
void add_transposed(const Context& context, ConstMatrix x, Matrix sum);

// sums[t] = Σ_j x[rows[t * count + j]], for j below `count`.
void sum_chosen_rows(const Context& context, ConstMatrix x, const int64_t* rows, int64_t count, Matrix sums);

// y = x * scale + shift, with one scale and shift for each column. Either may be null.
void scale_columns(const Context& context, ConstMatrix x, const float* scale, const float* shift, Matrix y);

void column_sums(const Context& context, ConstMatrix x, float* sums);

// Computes d_x = d_y * scale and, unless d_scale is null, d_scale = Σ d_y * x over the rows, in one pass.
void scale_columns_backward(const Context& context, ConstMatrix x, const float* scale, ConstMatrix d_y, Matrix d_x,
                            float* d_scale);

// The backward pass is the same call on the gradient.
void dropout(const Context& context, const Dropout& dropout, ConstMatrix x, Matrix y);

// Rotates each pair (i, i + half) of the query and key heads in packed Q, K, V, and copies the rest. `tables` has each
// token's `half` cosines, then its sines. A `direction` of -1 rotates back, which is the backward pass.
void rope(const Context& context, const Heads& heads, ConstMatrix tables, float direction, ConstMatrix x, Matrix y);

}  // namespace graft::kernels::cpu
