// The back end that runs jobs as TrainJobs of Kubeflow Trainer.
#pragma once

#include "jobs/backend.h"
#include "jobs/kubernetes/config.h"

namespace graft::jobs {

std::unique_ptr<Backend> kubernetes_backend(Cluster cluster);

}  // namespace graft::jobs
