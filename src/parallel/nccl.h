// Collectives on GPU tensors. CMake links nccl.cpp or no_nccl.cpp.
#pragma once

#include <memory>
#include <string>

#include "parallel/group.h"

namespace graft::parallel {

std::string nccl_version();  // Empty in a build without it.

// Returns an NCCL group of the same ranks as `hosts`, each on its own GPU. All of them must call this. The group's
// collectives never block the host: they run on their own stream, and a Wait only orders the current stream's later
// work after them.
std::unique_ptr<Group> connect_gpus(const Group& hosts, at::Device gpu);

}  // namespace graft::parallel
