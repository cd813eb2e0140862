#pragma once

namespace graft::workflows {

// Call it when the user asked for a GPU if there is one, and the work is about to start on the CPU. A build for the CPU
// can't ask the driver, so this looks for the signs of a GPU. In a pod that was given one, it throws an InputError: the
// pod would hold the GPU idle through a run that is many times as long. Elsewhere it warns.
void check_for_unused_gpu();

}  // namespace graft::workflows
