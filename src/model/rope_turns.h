// RoPE's angles. They are in single precision, as transformers has them: at position 8,000 a rounding in a frequency
// is a visible turn.
#pragma once

#include "model/rope.h"
#include "ops/tensor.h"

namespace graft::model {

// Radians a position, [rope.size / 2]. `long_row` is for longrope.
Tensor rope_frequencies(const Rope& rope, bool long_row = false);

// [tokens, rope.size]: cosines, then sines. `row_lengths` has the length of each token's row.
Tensor rope_turns(const Rope& rope, const Tensor& positions, const Tensor& row_lengths);

}  // namespace graft::model
