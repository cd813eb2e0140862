// Builds a decoder from a model source.
#pragma once

#include "model/families/families.h"
#include "model/layers/decoder.h"
#include "model/weights/source.h"

namespace graft::model {

// Checks every tensor's presence and shape, but reads almost none of the weights.
Decoder load_decoder(ModelSource source);

inline Decoder load_decoder(const fs::path& folder) { return load_decoder(open_model(folder)); }
// Reads only the folder's config.json: see blank_model.
inline Decoder blank_decoder(const fs::path& folder) { return load_decoder(blank_model(read_config(folder))); }

// Writes a config.json to go with the decoder's weights in fp32, in which no update is rounded away.
void save_config(const Decoder& decoder, const fs::path& folder);

}  // namespace graft::model
