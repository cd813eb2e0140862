// Rounding weights to 16 bits without losing what was trained into them.
#pragma once

#include "ops/tensor.h"

namespace graft::model {

// A tuned weight is its base's value, which a 16-bit type holds exactly, plus an update that is often less than half a
// step of that type. Rounding to nearest then gives the base's value back, and the update is lost. Stochastic rounding
// goes to either neighbour with a probability that grows with its nearness, so sums over many weights keep the update.
enum class Rounding { kNearest, kStochastic };

// The tensor in `type`. A value that the type holds stays as it is. Each random choice is a hash of `name` and the
// value's position, so the result is the same every time.
Tensor rounded(const Tensor& tensor, at::ScalarType type, Rounding rounding, std::string_view name);

}  // namespace graft::model
