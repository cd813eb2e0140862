#pragma once

#include "text/grammar/json_schema.h"

namespace graft::text {

// Returns the JSON numbers that are within all the bounds, and are multiples of all the divisors. An integer has no
// fraction, and only a number with neither a bound nor a divisor may have an exponent. Every such value has a spelling.
Automaton number_automaton(bool integers_only, const std::vector<JsonSchema::Bound>& bounds,
                           const std::vector<Json>& divisors, Budget& budget);

}  // namespace graft::text
