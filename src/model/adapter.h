// Puts an adapter on a decoder to train, and takes it off as PEFT's tensors.
// Call Decoder::refresh before the decoder runs, once its weights are in their final format.
#pragma once

#include "formats/peft.h"
#include "model/decoder.h"

namespace graft::model {

// PEFT's start, which changes nothing yet: A uniform in ±1 / sqrt(in) and B zero; on an embedding, A zero and B normal.
// `blocks` is layers_to_transform. Returns the configuration as PEFT would save it.
formats::LoraConfig start_adapter(Decoder& decoder, formats::LoraConfig config, uint64_t seed,
                                  std::span<const int64_t> blocks = {});

// Starts from a saved adapter instead. `dropout` replaces its own.
formats::LoraConfig continue_adapter(Decoder& decoder, formats::PeftAdapter adapter, float dropout);

std::vector<Parameter> adapter_parameters(Decoder& decoder);

// Those, whole, and the frozen tensors that the adapter brought with it. DoRA's magnitudes exist from the first refresh
// on.
formats::NamedTensors adapter_tensors(Decoder& decoder, const parallel::Group& group = {});

}  // namespace graft::model
