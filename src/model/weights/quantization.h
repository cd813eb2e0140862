// QLoRA's quantisation of a base's weights.
#pragma once

#include "model/layers/decoder.h"

namespace graft::model {

// The blocks' projections, except routers, those in MXFP4, and those whose weight the adapter replaces. There are none
// in a checkpoint that bitsandbytes or llama.cpp has quantised.
std::vector<const Projection*> quantizable(const Decoder& decoder, const Adapter& adapter);

// Replaces the weight with NF4 as bitsandbytes makes it: in blocks of 64, with double quantisation.
void quantize(Projection& projection, const ops::Backend& backend);

}  // namespace graft::model
