// Takes weights from their files to the form and the device in which a backend uses them.
#pragma once

#include "model/layers/decoder.h"

namespace graft::model {

// What the weights are for, which decides how they are held.
struct WeightUse {
  bool quantized = false;    // The blocks' weights become NF4.
  bool all_train = false;    // The weights keep their type, and stay in their files until the optimiser takes them.
  bool prepared = false;     // The backend prepares the frozen weights for training.
  bool decodes = false;      // Products will have few rows.
  bool streamed = false;     // Decoding will go on for long enough to repay a copy to huge pages.
  bool interleaved = false;  // While they are copied, weights in ggml's types are interleaved for 8-bit products.
  bool read_once = false;    // The weights stay views of their files, as for an export.
  // The data-parallel ranks among which the matrices are fully sharded, or null. It rules out preparing and decoding.
  const parallel::Group* shards_over = nullptr;
};

// Quantises, shards, places and prepares a base and its adapter, in an order that never holds more than one whole
// tensor twice. Unless `use` says otherwise, no later change to the files affects them. A base weight that the adapter
// replaces is left in its file, so that module then runs only under this adapter.
void make_ready(Decoder& decoder, Adapter& adapter, const ops::Backend& backend, const parallel::Group& group,
                const WeightUse& use);

// Shards and places one more adapter for `base`, which was made ready with none. `whole` is the base as it was loaded.
void make_ready_beside(Adapter& adapter, const Decoder& base, const Decoder& whole, const ops::Backend& backend,
                       const parallel::Group& group);

// Lets a copy of a decoder that was made ready for training decode too. Nearly all of its weights stay shared.
void make_ready_to_decode(Decoder& decoder);

// A frozen weight that WeightUse::prepared prepares.
struct PreparableWeight {
  ops::Weight weight;
  // Its stored values are then let go, so only the forward and backward passes can use it afterwards. The head keeps
  // its values, since they may be the embedding's too.
  bool replaces_values;
};
std::vector<PreparableWeight> preparable_weights(const Decoder& decoder, const Adapter& adapter);

}  // namespace graft::model
