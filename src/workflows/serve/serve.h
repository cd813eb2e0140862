#pragma once

#include "workflows/host.h"
#include "workflows/serve/spec.h"

namespace graft::workflows {

// Runs the engine of a server that is listening, and returns once the program has stopped them both.
using RunUntilStopped = std::function<void(server::Server& server, infer::Engine& engine)>;

// Loads this rank's shard of the model. Rank 0 then answers requests, and the other ranks follow it until it stops.
// The spec must have been checked.
void serve(ServeSpec spec, const Host& host, const RunUntilStopped& run_until_stopped);

}  // namespace graft::workflows
