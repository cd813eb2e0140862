// An adapter's factors in the form in which a backend multiplies by them.
#pragma once

#include "model/layers/decoder.h"

namespace graft::model {

// Brings Adapter::joined_factors up to date, so that a backend converts the factors once a step and not in every
// product. Once it has been called, call it again whenever the factors change.
void refresh_joined_factors(Adapter& adapter, const Decoder& decoder, const ops::Backend& backend);

}  // namespace graft::model
