// Tells whether two checkpoints hold the same weights.
#pragma once

#include "formats/peft.h"
#include "model/layers/decoder.h"

namespace graft::model {

// Hashes a sample of every tensor's values, so it reads little. The folder, the shards, config.json and a wider
// floating-point type make no difference. `base` must be as it was loaded: not yet quantised or sharded.
// Adapters store the result, so the way in which it is computed must never change.
formats::WeightsIdentity identify(const Decoder& base);

// A stricter hash, for resuming: of config.json, and of the first bytes of every tensor. Checkpoints store it.
uint64_t fingerprint(const Decoder& base);

}  // namespace graft::model
