// Matrix products with weights in ggml's types, which are multiplied as they are packed.
#pragma once

#include "kernels/cpu/few_rows.h"

namespace graft::kernels::cpu {

// C = A Bᵀ, where each B is a whole matrix of interleaved rows (see RowEncoding), and all the products have the same A.
// A is rounded to 8 bits, with a scale for each 32 values. A row of C doesn't depend on the other rows of A.
void multiply_interleaved(const Context& context, std::span<const PlainProduct> products);

}  // namespace graft::kernels::cpu
