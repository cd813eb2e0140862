#pragma once

#include "workflows/run/observer.h"

namespace graft::megatron {

// Logs Megatron's line every `interval` steps, and after the last of the run's `steps`.
workflows::Observer iteration_log(int64_t interval, int64_t steps);

}  // namespace graft::megatron
