// Takes a decoder's weights from their files to the form and the device in which a backend uses them.
#pragma once

#include "model/decoder.h"

namespace graft::model {

// What the weights are for, which decides how they are held.
struct WeightUse {
  bool quantized = false;  // The blocks' weights become NF4.
  bool all_train = false;  // They keep their type, and stay in their files until the optimiser takes them.
  bool prepared = false;   // The backend prepares the frozen ones for training.
  bool decodes = false;    // Products will have few rows.
  bool streamed = false;   // They will be decoded from for long enough to repay a copy to huge pages.
  bool read_once = false;  // They stay views of their files, as for an export.
};

// Quantises, shards, places and prepares the weights of a decoder and its adapter, in the one order that never holds
// more than one whole tensor twice. Unless `use` says otherwise, no later change to the files affects the decoder.
void make_ready(Decoder& decoder, const ops::Backend& backend, const parallel::Group& group, const WeightUse& use);

// The same for a copy of the whole decoder that has since taken an adapter. What that didn't replace is `base`'s,
// which is ready already.
void make_ready_beside(Decoder& adapted, Decoder& base, const ops::Backend& backend, const parallel::Group& group);

// The projections of the blocks, and the head, whose weights stay as they are while an adapter trains.
std::vector<Projection*> frozen_projections(Decoder& decoder);

// Whether preparing a frozen projection lets its stored values go, so that nothing but the forward and backward passes
// can use it afterwards. The head keeps its own, which may be the embedding's too.
bool preparing_replaces_values(const Decoder& decoder, const Projection& projection);

}  // namespace graft::model
