// What config.json's quantization_config says.
#pragma once

#include "model/config.h"

namespace graft::model::families {

// Throws an InputError that names any format that Graft can't read, and says what to use.
StoredQuantization read_quantization(const Settings& settings);

}  // namespace graft::model::families
