#include "jobs/runtime.h"

#include "jobs/resources.h"

namespace graft::jobs {
namespace {

const Json& container_of_step(const Json& replicated_jobs, std::string_view step, std::string_view container) {
  for (const Json& job : replicated_jobs) {
    if (label_of(at(job, "template"), "trainer.kubeflow.org/trainjob-ancestor-step") == step)
      return named(at(pod_spec(job), "containers"), container);
  }
  return named(Json(), container);
}

}  // namespace

std::string initializer_step(std::string_view initializer) { return std::string(initializer) + "-initializer"; }

const Json& pod_spec(const Json& replicated_job) { return at(replicated_job, "template/spec/template/spec"); }

std::string Runtime::framework() const { return label_of(manifest, "trainer.kubeflow.org/framework"); }

std::string Runtime::policy() const {
  for (const char* policy : {"torch", "mpi", "jax", "xgboost"}) {
    if (at(manifest, "spec/mlPolicy").contains(policy)) return policy;
  }
  return "";
}

const Json& Runtime::trainer_container() const { return container_of_step(replicated_jobs(), "trainer", kNode); }

const Json& Runtime::initializer_container(std::string_view initializer) const {
  const std::string step = initializer_step(initializer);
  return container_of_step(replicated_jobs(), step, step);
}

Json Runtime::summary() const {
  Device device = device_of(at(trainer_container(), "resources"));
  if (const auto slots = number_at(manifest, "spec/mlPolicy/mpi/numProcPerNode")) device.count = std::to_string(*slots);
  // As in the SDK, the device count is the total over all the nodes.
  if (!device.count.empty() && device.count.size() < 9 &&
      device.count.find_first_not_of("0123456789") == std::string::npos)
    device.count = std::to_string(std::stoll(device.count) * num_nodes());
  Json summary;
  summary["name"] = name();
  summary["kind"] = kind();
  summary["framework"] = framework();
  summary["image"] = text_at(trainer_container(), "image");
  summary["command"] = words_at(trainer_container(), "command");
  summary["num_nodes"] = num_nodes();
  summary["device"] = device.kind;
  summary["device_count"] = device.count;
  return summary;
}

}  // namespace graft::jobs
