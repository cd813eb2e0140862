// Compiles the kernels for the host, over the emulated grid.
#include "kernels/cuda/table.h"

namespace graft::kernels::cuda {

Kernels emulated_kernels() { return emulated::table(); }

}  // namespace graft::kernels::cuda
