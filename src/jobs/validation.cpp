#include "jobs/validation.h"

#include "base/error.h"
#include "jobs/torchtune.h"

namespace graft::jobs {
namespace {

constexpr size_t kLongestName = 63;
constexpr size_t kMostItems = 128;
constexpr size_t kLongestArgument = (128 << 10) - 1;  // Linux's limit is lower than the schema's.
constexpr int64_t kMostWorkers = 100'000;             // This is Kubernetes' limit for an indexed Job.

void check_text(const Json& value, const std::string& place) {
  if (value.is_structured()) {
    for (const auto& [key, member] : value.items()) check_text(member, fmt::format("{}.{}", place, key));
  }
  if (!value.is_string()) return;
  const auto& text = value.get_ref<const std::string&>();
  if (text.size() > kLongestArgument)
    throw InputError("{} has {} bytes, more than a process can be given; put it in a file", place, text.size());
  if (text.find('\0') != std::string::npos) throw InputError("{} has a zero byte", place);
  const auto dumped = [&](Json::error_handler_t invalid) { return value.dump(-1, ' ', false, invalid); };
  if (dumped(Json::error_handler_t::ignore) != dumped(Json::error_handler_t::replace))
    throw InputError("{} is not UTF-8", place);
}

void check_sizes(const Submission& submission) {
  for (const char* field : {"command", "args", "env"}) {
    if (const size_t size = at(submission.trainer(), field).size(); size > kMostItems)
      throw InputError("the trainer's {} has {} entries, but a TrainJob takes {}", field, size, kMostItems);
  }
  for (const auto& [field, name] : {std::pair{"numNodes", "num_nodes"}, {"numProcPerNode", "num_proc_per_node"}}) {
    if (const int64_t count = number_at(submission.trainer(), field).value_or(1); count < 1 || count > kMostWorkers)
      throw InputError("{} is {}, but must be from 1 to {}", name, count, kMostWorkers);
  }
  if (number_at(submission.job, "spec/activeDeadlineSeconds").value_or(1) < 1)
    throw InputError("the deadline must be at least a second");
}

void check_pod_names(const Submission& submission) {
  for (const Json& job : submission.runtime.replicated_jobs()) {
    const std::string part = text_at(job, "name");
    const std::string pod =
        fmt::format("{}-{}-0-{}-xxxxx", submission.name(), part, part == kNode ? submission.num_nodes() - 1 : 0);
    if (pod.size() > kLongestName) {
      throw InputError("the job's name must be {} shorter, so that {} fits a pod's {} characters",
                       pod.size() - kLongestName, pod, kLongestName);
    }
  }
}

bool is_reserved(const std::string& policy, std::string_view name) {
  if (policy == "torch")
    return among(name, {"PET_NNODES", "PET_NPROC_PER_NODE", "PET_NODE_RANK", "PET_MASTER_ADDR", "PET_MASTER_PORT"});
  if (policy == "xgboost")
    return among(name, {"DMLC_TRACKER_URI", "DMLC_TRACKER_PORT", "DMLC_TASK_ID", "DMLC_NUM_WORKER"});
  return policy == "mpi" && among(name, {"OMPI_MCA_orte_default_hostfile", "OMPI_MCA_orte_keep_fqdn_hostnames",
                                         "OMPI_MCA_orte_set_default_slots", "OMPI_MCA_plm_rsh_args"});
}

void check_policy(const Submission& submission) {
  const Runtime& runtime = submission.runtime;
  const std::string policy = runtime.policy();
  for (const Json& variable : at(submission.trainer(), "env")) {
    if (const std::string name = text_at(variable, "name"); is_reserved(policy, name))
      throw InputError("the variable {} is set by the runtime {}; leave it out", name, runtime.name());
  }
  if (submission.trainer().contains("numProcPerNode") && policy != "torch" && policy != "mpi")
    throw InputError("the runtime {} starts one process a node; leave num_proc_per_node out", runtime.name());
  if (at(runtime.manifest, "spec/mlPolicy/mpi/runLauncherAsNode") == true && submission.num_nodes() > 1 &&
      (named(runtime.replicated_jobs(), "launcher").is_null() || named(runtime.replicated_jobs(), kNode).is_null()))
    throw InputError("the runtime {} lacks a launcher or a node job, so num_nodes must be 1", runtime.name());
  if (is_tune_job(submission)) validate_tune_job(submission);
}

void check_initializers(const Submission& submission) {
  for (const auto& [kind, initializer] : at(submission.job, "spec/initializer").items()) {
    if (named(at(submission.runtime.initializer_container(kind), "volumeMounts"), "initializer").is_null()) {
      throw InputError("the runtime {} has no {} that mounts the volume `initializer`; use another, or fetch the {}",
                       submission.runtime.name(), initializer_step(kind), kind + " in the trainer");
    }
    const std::string uri = text_at(initializer, "storageUri");
    const size_t scheme = uri.find("://");
    if (!uri.empty() && (scheme == 0 || scheme == std::string::npos || scheme + 3 == uri.size()))
      throw InputError("the {}'s address is {:?}, but must be like hf://owner/name or s3://bucket/key", kind, uri);
  }
}

void check_patch(const Json& patch, const Runtime& runtime) {
  const std::string name = text_at(patch, "name");
  const Json& job = named(runtime.replicated_jobs(), name);
  if (job.is_null()) throw InputError("a patch names the job {:?}, which {} doesn't have", name, runtime.name());
  for (const char* list : {"containers", "initContainers"}) {
    for (const Json& container : at(pod_spec(patch), list)) {
      const std::string target = text_at(container, "name");
      if (named(at(pod_spec(job), list), target).is_null())
        throw InputError("a patch names {:?}, which is not among the {} of the job {}", target, list, name);
      if (!at(container, "env").empty() && among(target, {kNode, "dataset-initializer", "model-initializer"}))
        throw InputError("a patch can't set the variables of {}; give them with the trainer or initializer", target);
    }
  }
}

}  // namespace

bool is_object_name(const std::string& name) {
  return !name.empty() && name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-.") == std::string::npos &&
         std::isalnum(name.front()) != 0 && std::isalnum(name.back()) != 0;
}

void check_job_name(const std::string& name) {
  if (is_object_name(name) && name.size() <= kLongestName && name[0] >= 'a' && name.find('.') == std::string::npos)
    return;
  throw InputError("{:?} can't be a job's name: use up to {} of a-z, 0-9 and -, from a letter to a letter or digit",
                   name, kLongestName);
}

void check_object_name(const std::string& name, std::string_view kind) {
  if (!is_object_name(name)) throw InputError("{:?} can't be a {}'s name: use a-z, 0-9, - and .", name, kind);
}

void validate(const Submission& submission) {
  check_job_name(submission.name());
  if (submission.runtime.trainer_container().is_null())
    throw InputError("the runtime {} has no container `node` in a job of the step `trainer`",
                     submission.runtime.name());
  check_text(submission.job, "TrainJob");
  for (const auto& [key, value] : submission.secrets) check_text(value, key);
  check_sizes(submission);
  check_pod_names(submission);
  check_policy(submission);
  check_initializers(submission);
  for (const Json& patches : at(submission.job, "spec/runtimePatches")) {
    for (const Json& patch : at(patches, "trainingRuntimeSpec/template/spec/replicatedJobs"))
      check_patch(patch, submission.runtime);
  }
}

}  // namespace graft::jobs
