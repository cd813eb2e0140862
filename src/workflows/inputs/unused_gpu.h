#pragma once

namespace graft::workflows {

// Call it when the user asked for a GPU if there is one, and the work is about to start on the CPU. A build for the CPU
// can't ask the driver, so this looks for the signs of a GPU. In a pod that was given one, it throws an InputError: the
// pod would hold the GPU idle through a run that is many times as long. Elsewhere it warns.
// `cpu_setting` is how the user would ask for the CPU.
void check_for_unused_gpu(const char* cpu_setting);

}  // namespace graft::workflows
