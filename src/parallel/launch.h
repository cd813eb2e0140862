// Finds this process's rank from its launcher (torchrun, mpirun, srun or Kubeflow), and starts local ranks itself.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "base/process.h"

namespace graft::parallel {

// The rendezvous point of the ranks: a c10d store on rank 0's machine.
struct Rendezvous {
  std::string host;
  int port = 0;
  std::string job;      // A prefix that separates this run's keys in the store from another run's.
  bool served = false;  // True if torchrun hosts the store. Otherwise rank 0 does.
  // For ranks that start_local_ranks started on one machine, the descriptor of a file store. There is then no port.
  std::optional<int> file;
};

struct Timeouts {
  // How long all ranks may take to start. A pod may be queued, or pulling its image.
  std::chrono::seconds arrival{15 * 60};
  // How long a rank may send no heartbeat. Even a busy rank sends one every second.
  std::chrono::seconds silence{15};
};

struct Launch {
  int64_t rank = 0;
  int64_t size = 1;
  int64_t local_rank = 0;
  int64_t local_size = 1;  // The number of ranks on this machine.

  // Only src/parallel reads the remaining fields.
  Rendezvous rendezvous;
  Timeouts timeouts;
  std::optional<int64_t> cores;  // This rank's number of cores, if the launcher decides it.
  // Under start_local_ranks, the descriptor of the file in which this rank tells the parent why it was stopped.
  std::optional<int> notices;

  // Returns how many threads this rank should use: its part of the machine's cores.
  int threads() const;
};

// Ends the process at once with this exit status, and doesn't return. The program supplies it.
using EndProcess = std::function<void(int status)>;

// Reads the environment variables of start_local_ranks, torchrun, mpirun or srun. Without any, the launch has one rank.
Launch detect_launch(const Variables& variables = environment());

// Returns the number of usable GPUs, since PET_NPROC_PER_NODE=auto means one rank for each. An empty function counts as
// no GPU.
using CountGpus = std::function<int64_t()>;

// Starts this machine's ranks, if `nproc` or Kubeflow's PET_* variables ask for several and this process isn't already
// one of them. Each runs this program with `arguments` (the command's name first). Waits for them and returns the exit
// status, or returns nothing if this process should do the work itself. A failure that the first local rank hasn't
// printed is thrown.
std::optional<int> start_local_ranks(std::optional<int64_t> nproc, std::span<const std::string> arguments,
                                     const CountGpus& count_gpus = {});

}  // namespace graft::parallel
