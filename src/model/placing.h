#pragma once

#include "model/decoder.h"

namespace graft::model {

// Moves a decoder and its adapter to the backend's device. Beside 16-bit activations, dense weights take their type
// too, unless they are to train.
void place(Decoder& decoder, const ops::Backend& backend, bool weights_train = false);

// The projections of the blocks, and the head, whose weights stay as they are while an adapter trains.
std::vector<Projection*> frozen_projections(Decoder& decoder);

// Whether preparing a frozen projection lets its stored values go, so that nothing but the forward and backward passes
// can use it afterwards. The head keeps its own, which may be the embedding's too.
bool preparing_replaces_values(const Decoder& decoder, const Projection& projection);

// Has the backend prepare the frozen projections for training.
void prepare_frozen_weights(Decoder& decoder, const ops::Backend& backend);

}  // namespace graft::model
