// The process that runs a local job's pods and keeps its record.
#pragma once

#include "jobs/local/pods.h"

namespace graft::jobs {

constexpr int kGraceSeconds = 30;  // Between SIGTERM and SIGKILL, as for a pod.

// Starts `program`, which calls supervise(), and returns once the job has its record. The pods reach it through
// memory, since they hold secrets.
void start_supervisor(const Words& program, const JobFolder& folder, const Json& record, const std::vector<Pod>& pods,
                      bool keep_packages);

// Call it in a process of its own. It reads the job from standard input, forks a detached supervisor, and returns.
void supervise();

std::string host_name();

}  // namespace graft::jobs
