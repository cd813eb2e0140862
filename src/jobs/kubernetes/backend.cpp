#include "jobs/kubernetes/backend.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/log.h"
#include "jobs/command.h"
#include "jobs/kubernetes/api.h"
#include "jobs/validation.h"

namespace graft::jobs {
namespace {

constexpr const char* kJobLabel = "jobset.sigs.k8s.io/jobset-name";

Step step_of(const Json& pod, const Runtime& runtime) {
  const std::string part = label_of(pod, "jobset.sigs.k8s.io/replicatedjob-name");
  const bool is_node = among(part, {kNode, "launcher"});
  if (!is_node && !among(part, {"dataset-initializer", "model-initializer"})) return {};
  const Json& container = named(at(pod, "spec/containers"), is_node ? kNode : part);
  Step step{part, text_at(pod, "status/phase"), text_at(pod, "metadata/name"), device_of(at(container, "resources"))};
  if (!is_node) return step;
  // MPI's launcher is the first node.
  const long index = std::strtol(label_of(pod, "batch.kubernetes.io/job-completion-index").c_str(), nullptr, 10);
  step.name = fmt::format("node-{}", index + (runtime.policy() == "mpi" && part == kNode ? 1 : 0));
  const std::string processes = text_at(named(at(container, "env"), "PET_NPROC_PER_NODE"), "value");
  if (!processes.empty() && processes != "auto") step.device.count = processes;
  return step;
}

Job job_from(const Json& object, const std::optional<Runtime>& runtime, const Json& pods) {
  Job job{.name = text_at(object, "metadata/name"), .created = text_at(object, "metadata/creationTimestamp")};
  if (runtime) {
    job.runtime = *runtime;
  } else {
    job.runtime.manifest["metadata"]["name"] = at(object, "spec/runtimeRef/name");
    job.runtime.manifest["kind"] = at(object, "spec/runtimeRef/kind");
  }
  job.num_nodes = number_at(object, "spec/trainer/numNodes").value_or(job.runtime.num_nodes());

  std::map<std::string, std::pair<std::string, Step>> newest;  // A step that was restarted has several pods.
  for (const Json& pod : pods) {
    if (label_of(pod, kJobLabel) != job.name) continue;
    const Step step = step_of(pod, job.runtime);
    const std::string created = text_at(pod, "metadata/creationTimestamp");
    if (!step.name.empty() && created >= newest[step.name].first) newest[step.name] = {created, step};
  }
  int64_t started = 0;
  for (const auto& [name, entry] : newest) {
    job.steps.push_back(entry.second);
    started += name.starts_with(kNode) && among(entry.second.status, {"Running", "Succeeded"}) ? 1 : 0;
  }
  if (started >= job.num_nodes && at(object, "spec/suspend") != true) job.status = "Running";
  for (const Json& condition : at(object, "status/conditions")) {
    const std::string type = text_at(condition, "type");
    if (text_at(condition, "status") != "True" || !among(type, {"Complete", "Failed"})) continue;
    job.status = type;
    if (type == "Failed") job.message = text_at(condition, "message");
  }
  return job;
}

// Lists the PersistentVolumeClaims that JobSet made for the job and deletes with it, and that its trainer may have
// written its result to.
Words claims_with_results(const Json& object, const Runtime& runtime) {
  const Json& container = runtime.trainer_container();
  Words command;
  for (const char* field : {"command", "args"}) {
    const Json& trainer = at(object, "spec/trainer");
    std::ranges::move(words_at(trainer.contains(field) ? trainer : container, field), std::back_inserter(command));
  }
  const fs::path output = output_folder(command);
  Words claims;
  for (const Json& policy : at(runtime.manifest, "spec/template/spec/volumeClaimPolicies")) {
    if (text_at(policy, "retentionPolicy/whenDeleted") == "Retain") continue;  // JobSet's default is Delete.
    for (const Json& claim : at(policy, "templates")) {
      const std::string name = text_at(claim, "metadata/name");
      const Json& mount = named(at(container, "volumeMounts"), name);
      if (mount.is_null() || (output.is_absolute() && !is_inside(output, text_at(mount, "mountPath")))) continue;
      claims.push_back(fmt::format("{}-{}", name, text_at(object, "metadata/name")));
    }
  }
  return claims;
}

Json secret_of(const Submission& submission) {
  Json secret;
  secret["apiVersion"] = "v1";
  secret["kind"] = "Secret";
  secret["metadata"]["name"] = submission.secret_name;
  secret["immutable"] = true;
  for (const auto& [key, value] : submission.secrets) secret["stringData"][key] = value;
  return secret;
}

class KubernetesBackend final : public Backend {
 public:
  explicit KubernetesBackend(Cluster cluster) : api_(std::move(cluster)) {}

  std::string place() const override {
    return fmt::format("in the namespace {} of {}", api_.cluster().name_space, api_.cluster().server);
  }

  std::vector<Runtime> runtimes() override {
    std::vector<Runtime> runtimes;
    std::vector<std::string> refusals;
    for (const std::string& path : runtime_paths()) {
      try {
        for (const Json& item : api_.list(path)) runtimes.push_back({item});
      } catch (const ApiError& error) {
        if (error.status == 404) throw Error("{} has no Kubeflow Trainer 2; install it", api_.cluster().server);
        if (error.status != 403 || !refusals.empty()) throw;
        refusals.emplace_back(error.what());
      }
    }
    for (const std::string& refusal : refusals) log::warn("some runtimes can't be listed: {}", refusal);
    return runtimes;
  }

  std::optional<Runtime> runtime(const std::string& name) override {
    for (const std::string& path : runtime_paths()) {
      if (std::optional<Runtime> found = runtime_at(path, name)) return found;
    }
    return std::nullopt;
  }

  void check(const Submission& submission) override {
    post(trainer_path("trainjobs"), submission.job, "&dryRun=All");
    if (!submission.secrets.empty()) post(core_path("secrets"), secret_of(submission), "&dryRun=All");
  }

  // The job comes first, so that the Secret has an owner from the start and is deleted with it. Pods wait for their
  // Secret.
  void create(const Submission& submission) override {
    const Json job = post(trainer_path("trainjobs"), submission.job, "");
    if (submission.secrets.empty()) return;
    Json secret = secret_of(submission);
    Json& owner = secret["metadata"]["ownerReferences"].emplace_back();
    owner["apiVersion"] = kApiVersion;
    owner["kind"] = "TrainJob";
    owner["name"] = submission.name();
    owner["uid"] = at(job, "metadata/uid");
    try {
      post(core_path("secrets"), secret, "");
    } catch (const Error&) {
      remove(submission.name());
      throw;
    }
  }

  std::vector<Job> jobs() override {
    const Json objects = api_.list(trainer_path("trainjobs"));
    const Json pods = api_.list(core_path("pods"), kJobLabel);
    std::map<std::string, std::optional<Runtime>> runtimes;
    std::vector<Job> jobs;
    for (const Json& object : objects) {
      const auto [known, is_new] = runtimes.try_emplace(at(object, "spec/runtimeRef").dump());
      if (is_new) known->second = runtime_of(object);
      jobs.push_back(job_from(object, known->second, pods));
    }
    return jobs;
  }

  Job job(const std::string& name) override {
    const Json object = call_on_job("GET", name);
    return job_from(object, runtime_of(object), pods_of(name));
  }

  void remove(const std::string& name) override { call_on_job("DELETE", name); }

  // The API can't look inside a volume, so any job that has begun to train is assumed to have written to its volume.
  std::string results_at_stake(const std::string& name) override {
    const Json object = call_on_job("GET", name);
    const std::optional<Runtime> runtime = runtime_of(object);
    const Words claims = runtime ? claims_with_results(object, *runtime) : Words();
    if (runtime && claims.empty()) return "";
    const Job found = job_from(object, runtime, pods_of(name));
    const auto has_trained = [](const Step& step) { return step.name.starts_with(kNode) && step.status != "Pending"; };
    if (found.status != "Complete" && std::ranges::none_of(found.steps, has_trained)) return "";
    if (!runtime) return "any volume that its runtime, which can no longer be read, gave it for its result";
    return fmt::format("its result or checkpoints, in the PersistentVolumeClaim {}", fmt::join(claims, " and "));
  }

  std::unique_ptr<Log> log(const Job& /*job*/, const Step& step, bool follow) override {
    const std::string_view container = step.name.starts_with(kNode) ? kNode : step.name;
    return api_.stream(
        fmt::format("{}/{}/log?container={}&follow={}", core_path("pods"), step.pod_name, container, follow), follow);
  }

  std::vector<Event> events(const Job& job) override {
    std::set<std::string> objects = {"TrainJob/" + job.name, "JobSet/" + job.name};
    for (const Step& step : job.steps) objects.insert("Pod/" + step.pod_name);
    for (const Json& part : job.runtime.replicated_jobs())  // If a pod can't be created, the event is on its Job.
      objects.insert(fmt::format("Job/{}-{}-0", job.name, text_at(part, "name")));
    std::multimap<std::string, Event> by_time;
    for (const Json& item : api_.list(core_path("events"))) {
      Event event{"", text_at(item, "involvedObject/kind"), text_at(item, "involvedObject/name"),
                  text_at(item, "reason"), text_at(item, "message")};
      if (!objects.contains(fmt::format("{}/{}", event.kind, event.object))) continue;
      for (const char* field : {"firstTimestamp", "eventTime", "metadata/creationTimestamp"}) {
        if (event.time.empty()) event.time = text_at(item, field);
      }
      by_time.emplace(event.time.substr(0, event.time.find('Z')), event);
    }
    std::vector<Event> events;
    events.reserve(by_time.size());
    for (const auto& [time, event] : by_time) events.push_back(event);
    return events;
  }

 private:
  std::string core_path(std::string_view plural) const {
    return fmt::format("/api/v1/namespaces/{}/{}", api_.cluster().name_space, plural);
  }
  std::string trainer_path(std::string_view plural) const {
    return fmt::format("/apis/{}/namespaces/{}/{}", kApiVersion, api_.cluster().name_space, plural);
  }
  // The namespace's runtimes come first, because they take precedence over the cluster's of the same name.
  Words runtime_paths() const {
    return {trainer_path("trainingruntimes"), fmt::format("/apis/{}/clustertrainingruntimes", kApiVersion)};
  }

  Json pods_of(const std::string& job) { return api_.list(core_path("pods"), fmt::format("{}={}", kJobLabel, job)); }

  std::optional<Runtime> runtime_at(const std::string& path, const std::string& name) try {
    return Runtime{api_.call("GET", fmt::format("{}/{}", path, name))};
  } catch (const ApiError& error) {
    if (error.status != 404 && error.status != 403) throw;
    return std::nullopt;
  }

  std::optional<Runtime> runtime_of(const Json& job) {
    const std::string name = text_at(job, "spec/runtimeRef/name");
    if (!is_object_name(name)) return std::nullopt;
    return runtime_at(runtime_paths()[text_at(job, "spec/runtimeRef/kind") == "TrainingRuntime" ? 0 : 1], name);
  }

  Json post(const std::string& path, const Json& object, std::string_view query) try {
    return api_.call("POST", fmt::format("{}?fieldValidation=Strict{}", path, query), object);
  } catch (const ApiError& error) {
    if (error.status == 409) throw NameError("{}; delete it, or choose another name", error.what());
    if (error.status == 400 || error.status == 422) throw InputError("{}", error.what());
    throw;
  }

  Json call_on_job(const std::string& method, const std::string& name) try {
    return api_.call(method, fmt::format("{}/{}", trainer_path("trainjobs"), name));
  } catch (const ApiError& error) {
    if (error.status == 404) throw NameError("there is no job {} {}", name, place());
    throw;
  }

  Api api_;
};

}  // namespace

std::unique_ptr<Backend> kubernetes_backend(Cluster cluster) {
  return std::make_unique<KubernetesBackend>(std::move(cluster));
}

}  // namespace graft::jobs
