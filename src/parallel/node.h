// Decides how many ranks start_local_ranks starts on this machine, and where they sit among the machines.
#pragma once

#include "parallel/launch.h"

namespace graft::parallel {

// start_local_ranks sets these beside torchrun's variables. Each holds the number of an inherited file descriptor.
inline constexpr const char* kNoticesVariable = "GRAFT_NOTICES_FD";
inline constexpr const char* kStoreVariable = "GRAFT_STORE_FD";

struct Node {
  int64_t ranks = 1;  // How many to start on this machine.
  int64_t index = 0;  // This machine's number, from 0 to nodes - 1.
  int64_t nodes = 1;
  Rendezvous rendezvous;  // Set only when there are several nodes.
};

// Returns nothing if this process should do the work itself.
std::optional<Node> detect_node(std::optional<int64_t> nproc, const Variables& variables,
                                const CountGpus& count_gpus = {});

}  // namespace graft::parallel
