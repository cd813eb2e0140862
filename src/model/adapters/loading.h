// Turns an adapter as PEFT saves it into an Adapter for a base.
#pragma once

#include "formats/peft.h"
#include "model/layers/decoder.h"

namespace graft::model {

// Takes every tensor of the saved adapter, or throws an InputError that names one that has no place.
// `decoder` must not be sharded yet.
Adapter load_adapter(const Decoder& decoder, const formats::PeftAdapter& saved);

// If the head is tied, gives the adapter a head of its own that has the base's values.
void untie_head(const Decoder& decoder, Adapter& adapter);

}  // namespace graft::model
