// The command of a trainer's container. Its scripts are constants, and what users wrote is only ever an argument.
#pragma once

#include "jobs/request.h"
#include "jobs/runtime.h"

namespace graft::jobs {

constexpr std::string_view kHostfile = "/etc/mpi/hostfile";

// `variables` are the names that mpirun must pass on to other nodes. Empty if the runtime's own command is to run.
Words trainer_command(const Trainer& trainer, const RuntimeConfig& config, const Runtime& runtime,
                      const Words& variables);

// Returns the output folder that a command of `graft` or `tune` names, or an empty path.
fs::path output_folder(const Words& command);
// Compares the paths as text, without looking at the disk. It is false for a relative path.
bool is_inside(const fs::path& path, const fs::path& folder);

// In a container's command, arguments and variables, Kubernetes reads $(NAME) as a variable's value and $$ as $.
std::string escaped_for_kubernetes(std::string_view text);
std::string expanded_as_kubernetes(std::string_view text, const Pairs& variables);

}  // namespace graft::jobs
