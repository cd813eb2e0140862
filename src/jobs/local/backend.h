// Jobs as processes of this machine. Each has a folder, and a supervisor that outlives the client.
#pragma once

#include "jobs/backend.h"

namespace graft::jobs {

struct LocalConfig {
  std::string folder;          // By default $GRAFT_JOBS, or graft/jobs in the user's state folder.
  Words supervisor;            // A command that calls supervise().
  std::string programs;        // A folder that goes first on a job's PATH.
  bool keep_packages = false;  // Keep the job's pip packages after it has ended.
};

std::unique_ptr<Backend> local_backend(LocalConfig config);

}  // namespace graft::jobs
