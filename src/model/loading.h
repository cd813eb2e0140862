// Between a decoder and a Hugging Face model folder.
#pragma once

#include "model/decoder.h"

namespace graft::model {

// Checks every tensor's presence and shape, but reads almost nothing: the matrices stay views of the mapped files.
Decoder load_decoder(const fs::path& folder);
// Reads those of its weights that are still such views, so that no later change to the files affects the decoder.
void read_into_memory(Decoder& decoder);

// From config.json alone, with the norms and biases at their start. Its matrices have a shape, but no memory yet.
Decoder blank_decoder(const fs::path& folder);

// The blocks' projections, but for a router and those that an adapter replaces. None if the checkpoint is quantised.
std::vector<Projection*> quantizable(Decoder& decoder);
// Replaces their weights with NF4, as bitsandbytes makes it: block 64, double quantisation.
void quantize(Decoder& decoder, const ops::Backend& backend);
void quantize(Projection& projection, const ops::Backend& backend);

// Tells one unquantised model from another by its config.json and a sample of every tensor.
uint64_t fingerprint(Decoder& decoder, const fs::path& folder);

// `source`'s config.json, to go with the decoder's weights in fp32, where no update is rounded away.
void save_config(const Decoder& decoder, const fs::path& source, const fs::path& folder);

}  // namespace graft::model
