// How much memory a run needs on each rank, worked out from shapes alone.
#pragma once

#include "train/memory/plan.h"

namespace graft::train {

// The part of a plan that doesn't depend on its choices: the program, the weights and the optimiser's state.
MemoryPlan fixed_bytes(const model::Decoder& decoder, const model::Adapter& adapter, const Workload& workload);

int64_t activation_bytes(const model::Decoder& decoder, const model::Adapter& adapter, const Workload& workload,
                         int64_t micro_batch_tokens, int64_t recomputed_blocks);

// The cache that holds this many tokens of this many sequences while they are sampled.
int64_t cache_bytes(const model::Decoder& decoder, const Workload& workload, int64_t sequences, int64_t tokens);

// What preparing the frozen weights adds. It is negative if they are stored in more bytes than they then take.
int64_t preparation_bytes(const model::Decoder& decoder, const model::Adapter& adapter, const Workload& workload);

}  // namespace graft::train
