// Makes an adapter to train. Both functions leave `config` as PEFT would save it.
#pragma once

#include "formats/peft.h"
#include "model/layers/decoder.h"

namespace graft::model {

// PEFT's initialisation, which changes nothing yet: A is uniform in ±1 / sqrt(in) and B is zero. On an embedding, A is
// zero and B is normal. `blocks` is layers_to_transform.
Adapter start_adapter(const Decoder& decoder, formats::LoraConfig& config, uint64_t seed,
                      std::span<const int64_t> blocks = {});

// Starts from a saved adapter instead, with `dropout` in place of its own.
Adapter continue_adapter(const Decoder& decoder, formats::PeftAdapter saved, float dropout,
                         formats::LoraConfig& config);

}  // namespace graft::model
