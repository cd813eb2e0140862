// Lays an adapter out for serving, so that one batch can mix any number of adapters and read the base's weights once.
#pragma once

#include "model/layers/decoder.h"

namespace graft::model {

// Moves the adapter's low-rank updates and biases into Adapter::packed, except those of the experts and the tables. The
// adapter must be ready on its device, and can't be trained or saved afterwards. See PackedUpdates for `fully_sharded`.
void pack_for_serving(Adapter& adapter, const Decoder& decoder, bool fully_sharded = false);

}  // namespace graft::model
