// Implements nccl.h for a build without CUDA.
#include "base/error.h"
#include "parallel/nccl.h"

namespace graft::parallel {

std::string nccl_version() { return {}; }

std::unique_ptr<Group> connect_gpus(const Group& /*hosts*/, at::Device /*gpu*/, const OnFault& /*on_fault*/) {
  throw Error("this build has no NCCL; `make CUDA=1` makes one that does");
}

}  // namespace graft::parallel
