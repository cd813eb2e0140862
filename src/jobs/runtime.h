// A TrainingRuntime or a ClusterTrainingRuntime: the template of a job's pods.
#pragma once

#include "jobs/document.h"

namespace graft::jobs {

constexpr std::string_view kApiVersion = "trainer.kubeflow.org/v1alpha1";
constexpr std::string_view kNode = "node";

// "dataset" and "model": a job's initializers, each run by the step of that name with "-initializer".
constexpr const char* kInitializers[] = {"dataset", "model"};
std::string initializer_step(std::string_view initializer);

struct Runtime {
  Json manifest;

  std::string name() const { return text_at(manifest, "metadata/name"); }
  std::string kind() const { return text_at(manifest, "kind"); }
  std::string framework() const;
  std::string policy() const;  // "torch", "mpi", "jax", "xgboost" or nothing: which variables the controller sets.
  int64_t num_nodes() const { return number_at(manifest, "spec/mlPolicy/numNodes").value_or(1); }

  const Json& replicated_jobs() const { return at(manifest, "spec/template/spec/replicatedJobs"); }
  // These return null if the runtime has no such container.
  const Json& trainer_container() const;
  const Json& initializer_container(std::string_view initializer) const;

  Json summary() const;
};

// The part of a replicated job, or of a patch to one, that lists its containers.
const Json& pod_spec(const Json& replicated_job);

}  // namespace graft::jobs
