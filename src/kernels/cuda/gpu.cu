// Compiles the kernels for the GPU.
#include "kernels/cuda/table.h"

namespace graft::kernels::cuda {

Kernels gpu_kernels() { return gpu::table(); }

}  // namespace graft::kernels::cuda
