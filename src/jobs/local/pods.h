// Turns a job into processes as Kubeflow's controller and the kubelet would, with this machine as every node.
#pragma once

#include "base/process.h"
#include "jobs/local/folder.h"
#include "jobs/submission.h"

namespace graft::jobs {

struct Pod {
  std::string step;
  bool initializes = false;  // It is an initializer, which the other pods wait for.
  Words command;
  Variables variables;  // They include the secrets' values.
};

struct Machine {
  JobFolder folder;
  int port = 0;  // It replaces the usual 29500, so that jobs can run side by side.
  Variables inherited;
};

std::vector<Pod> local_pods(const Submission& submission, const Machine& machine);

int64_t mpi_slots(const Submission& submission);  // Returns the number of MPI ranks on each node.

}  // namespace graft::jobs
