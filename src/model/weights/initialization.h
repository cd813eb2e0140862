// The starting weights of a model that is pretrained from scratch.
#pragma once

#include "model/layers/decoder.h"

namespace graft::model {

// Fills the matrices of a blank model's shard, once they have memory. As in Megatron, they are normal, and those that
// add to the residual stream are narrower by sqrt(2 * blocks). The values don't depend on the ranks.
void initialize(Decoder& decoder, const parallel::Group& group, double deviation, uint64_t seed);

}  // namespace graft::model
