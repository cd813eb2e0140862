// Random starting values. Each depends on its key and its place alone, so not on the threads or the ranks.
#pragma once

#include "model/decoder.h"

namespace graft::model {

Tensor uniform_matrix(int64_t rows, int64_t columns, uint64_t key);  // In [0, 1).
Tensor normal_matrix(int64_t rows, int64_t columns, uint64_t key);

// Fills the matrices of a blank_decoder's shard, once they have memory, as Megatron does: normal, and narrower by
// sqrt(2 * blocks) where they add to the residual stream.
void initialize(Decoder& decoder, const parallel::Group& group, double deviation, uint64_t seed);

}  // namespace graft::model
