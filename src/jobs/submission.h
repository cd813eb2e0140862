// A request as the objects that a back end is given.
#pragma once

#include "jobs/request.h"
#include "jobs/runtime.h"

namespace graft::jobs {

struct Submission {
  Runtime runtime;
  Json job;  // The TrainJob. It names the Secret's keys, and holds none of their values.
  std::string secret_name;
  Pairs secrets;

  std::string name() const { return text_at(job, "metadata/name"); }
  const Json& trainer() const { return at(job, "spec/trainer"); }
  int64_t num_nodes() const { return number_at(trainer(), "numNodes").value_or(runtime.num_nodes()); }
  int64_t gpus_per_node() const;
  std::optional<int64_t> torch_processes() const;  // Per node. Empty for `auto`, which is one for each GPU.
};

Submission make_submission(const Request& request, const Runtime& runtime);

}  // namespace graft::jobs
