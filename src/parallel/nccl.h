// Collectives on GPU tensors. CMake links nccl.cpp or no_nccl.cpp.
#pragma once

#include <memory>
#include <string>

#include "parallel/group.h"

namespace graft::parallel {

std::string nccl_version();  // Empty in a build without it.

// Returns an NCCL group of the same ranks as `hosts`, each on its own GPU. All of them must call this. The group's
// collectives never block the host: they run on their own stream, and a Wait only orders the current stream's later
// work after them. So no call can report a broken link, and another thread calls `on_fault`, which must end the
// process.
using OnFault = std::function<void(const std::string& message)>;
std::unique_ptr<Group> connect_gpus(const Group& hosts, at::Device gpu, const OnFault& on_fault);

}  // namespace graft::parallel
