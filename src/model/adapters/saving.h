// An adapter's tensors, under the names that PEFT gives them.
#pragma once

#include "formats/peft.h"
#include "model/layers/decoder.h"

namespace graft::model {

// The tensors that train. DoRA's magnitudes exist only after the first refresh_dora.
std::vector<Parameter> trained_parameters(const Decoder& decoder, Adapter& adapter);

// All that the adapter's file holds: those tensors, gathered, and any frozen ones that came with a starting adapter.
// All the ranks of `group` must call it, and all the data-parallel ones if the decoder is fully sharded.
formats::NamedTensors adapter_tensors(const Decoder& decoder, const Adapter& adapter,
                                      const parallel::Group& group = {});

}  // namespace graft::model
