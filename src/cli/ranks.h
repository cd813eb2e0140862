// Runs a command as several processes, one for each rank.
#pragma once

#include "cli/arguments.h"
#include "parallel/launch.h"
#include "workflows/report.h"
#include "workflows/run/spec.h"

namespace graft::workflows {
struct Host;
}  // namespace graft::workflows

namespace graft::cli {

// If this process is to start the machine's ranks, runs the command again for each and returns their exit status.
std::optional<int> launch_ranks(const std::string& command, Arguments arguments, std::optional<int64_t> nproc,
                                const parallel::CountGpus& count_gpus = {});
std::optional<int> launch_ranks(const std::string& command, Arguments arguments, const workflows::RunSpec& spec);

// Connects this rank to the others, and trains. A signal or a closed pipe stops the run at a checkpoint.
workflows::Outcome train_as_rank(const parallel::Launch& launch, int64_t tensor_parallel_size,
                                 const std::function<workflows::Outcome(const workflows::Host&)>& train);

// Only rank 0 prints its report. Returns the exit status.
int print_rank_outcome(const parallel::Launch& launch, const workflows::Outcome& outcome, bool as_json);

}  // namespace graft::cli
