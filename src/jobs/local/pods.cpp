#include "jobs/local/pods.h"

#include <algorithm>

#include "base/error.h"
#include "jobs/command.h"
#include "jobs/programs.h"
#include "jobs/torchtune.h"

namespace graft::jobs {
namespace {

constexpr const char* kHead = "127.0.0.1";

// These variables give a process its rank. A real pod wouldn't inherit the client's, so a local one must not either.
bool is_launcher_variable(const std::string& name) {
  for (const char* prefix : {"PET_", "DMLC_", "OMPI_COMM_WORLD_", "KUBEFLOW_TRAINER_SERVER_"}) {
    if (name.starts_with(prefix)) return true;
  }
  return among(name, {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"});
}

// These names are so common that the client's variables may mean something else, and must not be sent to a hub or S3.
bool configures_an_initializer(const std::string& name) {
  return among(name, {"STORAGE_URI", "IGNORE_PATTERNS", "ACCESS_TOKEN", "ENDPOINT", "REGION", "ACCESS_KEY_ID",
                      "SECRET_ACCESS_KEY", "ROLE_ARN"});
}

Variables policy_variables(const Submission& submission, const Machine& machine, int64_t node) {
  const std::string policy = submission.runtime.policy();
  const std::string nodes = std::to_string(submission.num_nodes());
  const std::string index = std::to_string(node);
  const std::string port = std::to_string(machine.port);
  if (policy == "mpi") {
    return {{"OMPI_MCA_orte_default_hostfile", machine.folder.hostfile()},
            {"OMPI_MCA_orte_keep_fqdn_hostnames", "true"},
            {"OMPI_MCA_orte_set_default_slots", std::to_string(mpi_slots(submission))},
            {"OMPI_MCA_plm_rsh_args", "-o ConnectionAttempts=10"},
            // The nodes share this machine's cores. Open MPI 4 and 5 have different names for it.
            {"OMPI_MCA_hwloc_base_binding_policy", "none"},
            {"PRTE_MCA_hwloc_default_binding_policy", "none"}};
  }
  if (submission.trainer().is_null()) return {};
  if (policy == "jax") {
    return {{"JAX_NUM_PROCESSES", nodes},
            {"JAX_PROCESS_ID", index},
            {"JAX_COORDINATOR_ADDRESS", fmt::format("{}:{}", kHead, port)}};
  }
  if (policy == "xgboost") {
    const int64_t workers = submission.num_nodes() * std::max<int64_t>(submission.gpus_per_node(), 1);
    return {{"DMLC_TRACKER_URI", kHead},
            {"DMLC_TRACKER_PORT", port},
            {"DMLC_TASK_ID", index},
            {"DMLC_NUM_WORKER", std::to_string(workers)}};
  }
  if (policy != "torch") return {};
  const std::optional<int64_t> processes = submission.torch_processes();
  Variables variables = {{"PET_NNODES", nodes},
                         {"PET_NPROC_PER_NODE", processes ? std::to_string(*processes) : "auto"},
                         {"PET_NODE_RANK", index}};
  if (!is_tune_job(submission)) variables.insert({{"PET_MASTER_ADDR", kHead}, {"PET_MASTER_PORT", port}});
  return variables;
}

class PodBuilder {
 public:
  PodBuilder(const Submission& submission, const Machine& machine, const Json& container)
      : submission_(submission), machine_(machine), container_(container) {
    add_variables(at(container, "env"));
  }

  void add_variables(const Json& list) {
    for (const Json& variable : list) {
      const std::string name = text_at(variable, "name");
      const auto secret = submission_.secrets.find(text_at(variable, "valueFrom/secretKeyRef/key"));
      if (variable.contains("valueFrom") && secret == submission_.secrets.end())
        throw InputError("the variable {} is read from a cluster's object, and there is none on this machine", name);
      set(name, variable.contains("valueFrom") ? relocated(secret->second) : resolved(text_at(variable, "value")));
    }
  }
  void set(const std::string& name, const std::string& value) { own_[name] = value; }

  // `job` is the job's part for this container, whose command and arguments replace the runtime's.
  Pod build(const std::string& step, const Json& job) const {
    Pod pod{step, !step.starts_with(kNode), {}, machine_.inherited};
    for (const char* field : {"command", "args"}) {
      for (const std::string& word : words_at(job.contains(field) ? job : container_, field))
        pod.command.push_back(resolved(word));
    }
    if (pod.command.empty())
      throw InputError("{} has no command, and this machine can't run its image; give a command or a function", step);
    std::erase_if(pod.variables, [&](const auto& variable) {
      return pod.initializes ? configures_an_initializer(variable.first) : is_launcher_variable(variable.first);
    });
    for (const auto& [name, value] : own_) pod.variables[name] = value;
    pod.variables.emplace("PYTHONUNBUFFERED", "1");
    pod.variables["GRAFT_SCRATCH"] = machine_.folder.scratch();

    // pip installs into the job's folder, and never into the user's Python.
    const fs::path packages = machine_.folder.scratch() / step;
    pod.variables["PIP_TARGET"] = packages;
    pod.variables["PIP_USER"] = "0";
    for (const auto& [name, first] : {std::pair{"PYTHONPATH", packages}, {"PATH", packages / "bin"}}) {
      std::string& list = pod.variables[name];
      list = fmt::format("{}{}{}", first.string(), list.empty() ? "" : ":", list);
    }
    return pod;
  }

 private:
  std::string resolved(const std::string& text) const { return relocated(expanded_as_kubernetes(text, own_)); }

  // Rewrites a path in a pod's /workspace, alone or after "key=", to the same place in the job's folder.
  std::string relocated(std::string word) const {
    if (word == kHostfile) return machine_.folder.hostfile();
    if (named(at(container_, "volumeMounts"), "initializer").is_null()) return word;
    constexpr std::string_view kWorkspace = "/workspace/";
    const size_t start = word.starts_with('/') ? 0 : word.find('=') + 1;
    if (word.compare(start, kWorkspace.size(), kWorkspace) != 0) return word;
    const std::string inside = word.substr(start + kWorkspace.size());
    if (!among(inside.substr(0, inside.find('/')), {"dataset", "model", "output"})) return word;
    return word.substr(0, start) + (machine_.folder.workspace() / inside).string();
  }

  const Submission& submission_;
  const Machine& machine_;
  const Json& container_;
  Variables own_;
};

}  // namespace

int64_t mpi_slots(const Submission& submission) {
  if (const auto given = number_at(submission.trainer(), "numProcPerNode")) return *given;
  const int64_t usual = number_at(submission.runtime.manifest, "spec/mlPolicy/mpi/numProcPerNode").value_or(1);
  return usual == 1 ? std::max<int64_t>(submission.gpus_per_node(), 1) : usual;
}

std::vector<Pod> local_pods(const Submission& submission, const Machine& machine) {
  const Runtime& runtime = submission.runtime;
  std::vector<Pod> pods;
  for (const char* kind : kInitializers) {
    if (runtime.initializer_container(kind).is_null()) continue;
    PodBuilder builder(submission, machine, runtime.initializer_container(kind));
    const Json& given = at(at(submission.job, "spec/initializer"), kind);
    if (given.contains("storageUri"))
      builder.set("STORAGE_URI", expanded_as_kubernetes(text_at(given, "storageUri"), {}));
    builder.add_variables(at(given, "env"));
    pods.push_back(builder.build(initializer_step(kind), given));
  }

  Json trainer = submission.trainer();
  if (is_tune_job(submission)) trainer["command"] = tune_command(submission, fmt::format("{}:{}", kHead, machine.port));
  // mpirun starts every node's ranks itself.
  for (int64_t node = 0; node < (runtime.policy() == "mpi" ? 1 : submission.num_nodes()); ++node) {
    PodBuilder builder(submission, machine, runtime.trainer_container());
    builder.set("JOB_COMPLETION_INDEX", std::to_string(node));
    builder.add_variables(at(trainer, "env"));
    for (const auto& [name, value] : policy_variables(submission, machine, node)) builder.set(name, value);
    pods.push_back(builder.build(fmt::format("node-{}", node), trainer));
  }
  return pods;
}

}  // namespace graft::jobs
