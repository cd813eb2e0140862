// RoPE's angles. They are in single precision, as transformers has them: at position 8,000 a rounding in a frequency
// changes the angle visibly.
#pragma once

#include "model/rope.h"
#include "ops/tensor.h"

namespace graft::model {

// Returns [rope.size / 2] frequencies, in radians per position. `long_row` chooses between longrope's factors.
Tensor rope_frequencies(const Rope& rope, bool long_row = false);

// Returns [tokens, rope.size]: cosines, then sines. `row_lengths` has the length of each token's row.
Tensor rope_table(const Rope& rope, const Tensor& positions, const Tensor& row_lengths);

}  // namespace graft::model
