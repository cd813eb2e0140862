#pragma once

#include "formats/peft.h"
#include "model/decoder.h"

namespace graft::model {

// Applies every tensor of the adapter, or throws an InputError that names one it can't. The vocabulary may grow.
// Call Decoder::refresh before the decoder runs, once its weights are in their final format.
void load_adapter(Decoder& decoder, const formats::PeftAdapter& adapter);

// Notes the base parameters that modules_to_save and `bias` train, once the low-rank adapters are in place.
void mark_trained_overlays(Decoder& decoder, const formats::LoraConfig& config);

}  // namespace graft::model
