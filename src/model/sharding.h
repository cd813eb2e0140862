// Tensor parallelism: each rank keeps some of the heads, of the MLP's width and of the vocabulary.
#pragma once

#include "model/decoder.h"

namespace graft::model {

// Throws an InputError with the layouts of `ranks` processes that would divide the model, unless this one does.
void check_layout(const Config& config, int64_t tensor_ranks, int64_t ranks);

// Leaves this rank's shard of the decoder and of its adapter. With a `quantizer`, each weight is first quantised
// whole, so that its values don't depend on the layout.
void shard(Decoder& decoder, const parallel::Group& group, const ops::Backend* quantizer = nullptr);

}  // namespace graft::model
