// Connects a process group over a communication back end: Gloo for CPU tensors, and NCCL for GPU tensors.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <memory>
#include <string>
#include <vector>

#include "parallel/group.h"
#include "parallel/watch.h"

namespace c10d {
class Store;
}

namespace graft::parallel {

// Connects `members`, which are global ranks in the group's order. This process has the global rank `rank`. `store`
// must be private to the group, and `address` is where the others can reach this machine.
std::unique_ptr<Group> connect_group(const c10::intrusive_ptr<c10d::Store>& store, std::vector<int64_t> members,
                                     int64_t rank, const std::string& address, Watch& watch);

}  // namespace graft::parallel
