// Tensor parallelism: each rank keeps some of the heads, a part of each MLP's width and a part of the vocabulary.
#pragma once

#include "model/layers/decoder.h"

namespace graft::model {

// Throws an InputError if `tensor_ranks` doesn't divide the model. It names the sizes that would, for `ranks`
// processes.
void check_layout(const Decoder& decoder, int64_t tensor_ranks, int64_t ranks);

// Sets every module's partition to this rank of the group. No tensor changes yet.
void assign_ranks(Decoder& decoder, const Adapter& adapter, const parallel::Group& group);

// These two follow assign_ranks, and replace whole tensors with this rank's shards.
void shard_weight(Projection& projection, const parallel::Group& group);
void shard(Adapter& adapter, const Decoder& decoder, const parallel::Group& group);

}  // namespace graft::model
