// Turns an adapter as PEFT saves it into an Adapter for a base.
#pragma once

#include "formats/peft.h"
#include "model/layers/decoder.h"

namespace graft::model {

// Takes every tensor of the saved adapter, or throws an InputError that names one that has no place.
// `decoder` must not be sharded yet.
Adapter load_adapter(const Decoder& decoder, const formats::PeftAdapter& saved);

// The saved adapter's tensors by module, under the paths that the model's own class has. An adapter that was trained on
// text leaves the updates of a multimodal model's other towers at zero, and those are left out. Any other change to
// such a tower is an InputError.
std::map<std::string, formats::ModuleTensors> text_modules_of(const formats::PeftAdapter& saved,
                                                              const ModuleNames& names);

// If the head is tied, gives the adapter a head of its own that has the base's values.
void untie_head(const Decoder& decoder, Adapter& adapter);

}  // namespace graft::model
