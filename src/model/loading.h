// Between a decoder and a Hugging Face model folder.
#pragma once

#include "model/decoder.h"

namespace graft::model {

// Checks every tensor's presence and shape, but reads almost nothing: the matrices stay views of the mapped files.
Decoder load_decoder(const fs::path& folder);

// The blocks' projections, but for a router and those that an adapter replaces. None if the checkpoint is quantised.
std::vector<Projection*> quantizable(Decoder& decoder);
// Replaces their weights with NF4, as bitsandbytes makes it: block 64, double quantisation.
void quantize(Decoder& decoder, const ops::Backend& backend);

// Tells one unquantised model from another by its config.json and a sample of every tensor.
uint64_t fingerprint(Decoder& decoder, const fs::path& folder);

// Writes model.safetensors in fp32, so that no update is rounded away, and `source`'s config.json to go with it.
void save_decoder(Decoder& decoder, const fs::path& source, const fs::path& folder);

}  // namespace graft::model
