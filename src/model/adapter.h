// Puts a LoRA or DoRA adapter on a decoder's projections, and takes it off as PEFT's tensors.
// Call Decoder::refresh before the decoder runs, once its weights are in their final format.
#pragma once

#include "formats/peft.h"
#include "model/decoder.h"

namespace graft::model {

// PEFT's start, which changes nothing yet: A uniform in ±1 / sqrt(in), B zero. A target that matches nothing is an
// error.
void start_adapter(Decoder& decoder, const formats::LoraConfig& config, uint64_t seed);

// Applies every tensor of the adapter, or throws an InputError that names one it can't.
void load_adapter(Decoder& decoder, formats::PeftAdapter adapter);

std::vector<Parameter> adapter_parameters(Decoder& decoder);

// The shortest `target_modules` that names just the adapted projections.
std::vector<std::string> adapter_targets(Decoder& decoder);

}  // namespace graft::model
