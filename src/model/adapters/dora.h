// DoRA's row lengths, which follow from A and B.
#pragma once

#include "model/layers/decoder.h"

namespace graft::model {

// Brings the row lengths up to date. Call it before the adapter first runs, once the base's weights are in their final
// encoding, and again whenever the adapter's parameters change. All the ranks of `group` must call it.
void refresh_dora(Adapter& adapter, const Decoder& decoder, const ops::Backend& backend,
                  const parallel::Group& group = {});

}  // namespace graft::model
