#pragma once

#include "model/decoder.h"

namespace graft::model {

// Moves a decoder and its adapter to the backend's device. Beside 16-bit activations, dense weights take their type
// too, unless they are to train.
void place(Decoder& decoder, const ops::Backend& backend, bool weights_train = false);

// The projections of the blocks, and the head, whose weights stay as they are while an adapter trains.
std::vector<Projection*> frozen_projections(Decoder& decoder);

// Has the backend prepare those for training. The blocks' stored values are let go, so nothing but the forward and
// backward passes can use them afterwards. The head keeps its own, which may be the embedding's too.
void prepare_frozen_weights(Decoder& decoder, const ops::Backend& backend);

}  // namespace graft::model
