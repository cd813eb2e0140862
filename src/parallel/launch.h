// How this process came to be one of several, and how to start several.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "base/process.h"

namespace graft::parallel {

// Where the ranks meet: a c10d store on rank 0's machine.
struct Meeting {
  std::string host;
  int port = 0;
  std::string job;          // Tells this run's keys from another's.
  bool served = false;      // torchrun serves the store. Otherwise rank 0 does.
  std::optional<int> file;  // Under --nproc it is this inherited file, and there is no port.
};

struct Patience {
  std::chrono::seconds arrival{15 * 60};  // For all ranks to start: a pod may be queued, or pulling its image.
  std::chrono::seconds silence{15};       // For a sign of life. A busy rank gives one every second.
};

struct Launch {
  int64_t rank = 0;
  int64_t size = 1;
  int64_t local_rank = 0;
  int64_t local_size = 1;  // The ranks on this machine.

  // The rest is for this folder alone.
  Meeting meeting;
  Patience patience;
  std::optional<int64_t> cores;  // If the launcher decides them.
  std::optional<int> notices;    // Under start_local_ranks, the file in which a rank tells it why it stopped.

  // This rank's share of the machine's cores.
  int threads() const;
};

// Ends the process at once with this exit status, and doesn't return. The program supplies it.
using EndProcess = std::function<void(int status)>;

// From the variables of start_local_ranks, torchrun, mpirun or srun. Without any, one process.
Launch detect_launch(const Variables& variables = environment());

// The GPUs that the ranks would use: PET_NPROC_PER_NODE=auto is a rank for each. Empty for none.
using CountGpus = std::function<int64_t()>;

// If --nproc or Kubeflow's PET_* variables ask for local ranks and this process isn't one already, runs the program
// again with `arguments` (the command's name first) for each, reaps them, and returns the exit status. A failure that
// the first of them hasn't reported is thrown.
std::optional<int> start_local_ranks(std::optional<int64_t> nproc, std::span<const std::string> arguments,
                                     const CountGpus& count_gpus = {});

}  // namespace graft::parallel
