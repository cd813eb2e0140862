// Implements device.h for a build without CUDA.
#include "base/error.h"
#include "ops/cuda/device.h"

namespace graft::ops::cuda {
namespace {

[[noreturn]] void refuse() { throw InputError("this build runs on the CPU only; `make CUDA=1` makes the other"); }

}  // namespace

std::string build_description() { return {}; }
std::vector<Gpu> gpus() { return {}; }
at::Device select_gpu(int64_t) { refuse(); }
Memory memory_of(at::Device) { refuse(); }
void limit_allocator(at::Device) { refuse(); }
std::unique_ptr<Backend> make_backend(at::Device, at::ScalarType) { refuse(); }

}  // namespace graft::ops::cuda
