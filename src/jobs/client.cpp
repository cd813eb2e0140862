#include "jobs/client.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>

#include "base/log.h"
#include "base/spelling.h"
#include "jobs/kubernetes/backend.h"
#include "jobs/validation.h"

namespace graft::jobs {
namespace {

std::unique_ptr<Backend> choose_backend(const ClientConfig& config) {
  const ClusterChoice& choice = config.cluster;
  const bool names_cluster = !choice.config_file.empty() || !choice.context.empty() || !choice.name_space.empty();
  if (config.backend == "local") {
    if (names_cluster) throw InputError("the local back end has no kubeconfig, context or namespace; leave them out");
    return local_backend(config.local);
  }
  if (std::optional<Cluster> cluster = find_cluster(choice, environment()))
    return kubernetes_backend(*std::move(cluster));
  if (config.backend == "auto" && !names_cluster) return local_backend(config.local);
  throw InputError("no cluster is configured: no kubeconfig has a current context, and this is not a pod");
}

std::string listed(const std::vector<Runtime>& runtimes) {
  Words names;
  for (const Runtime& runtime : runtimes) names.push_back(fmt::format("{} ({})", runtime.name(), runtime.framework()));
  return names.empty() ? "none" : fmt::to_string(fmt::join(names, ", "));
}

// The steps that a job has, or will have.
Words step_names(const Job& job) {
  Words names;
  for (const char* initializer : kInitializers) {
    if (!job.runtime.initializer_container(initializer).is_null()) names.push_back(initializer_step(initializer));
  }
  for (int64_t node = 0; node < job.num_nodes; ++node) names.push_back(fmt::format("node-{}", node));
  return names;
}

// The log of a step that hasn't started yet. Reading it waits for the step.
class AwaitedLog final : public Log {
 public:
  AwaitedLog(Backend& backend, std::string job, std::string step)
      : backend_(backend), job_(std::move(job)), step_(std::move(step)) {}

  std::optional<std::string> read() override {
    if (log_) return log_->read();
    const Job job = backend_.job(job_);
    for (const Step& step : job.steps) {
      if (step.name == step_ && step.status != "Pending") log_ = backend_.log(job, step, true);
    }
    if (log_) return log_->read();
    if (job.ended()) return std::nullopt;
    sleep_seconds(0.9);
    return "";
  }

 private:
  Backend& backend_;
  std::string job_;
  std::string step_;
  std::unique_ptr<Log> log_;
};

}  // namespace

Client::Client(const ClientConfig& config) : backend_(choose_backend(config)) {}

std::vector<Runtime> Client::runtimes() const {
  std::map<std::string, Runtime> by_name;  // Of several runtimes with one name, the first is used.
  for (const Runtime& runtime : backend_->runtimes()) by_name.emplace(runtime.name(), runtime);
  std::vector<Runtime> labelled;
  for (const auto& [name, runtime] : by_name) {
    if (!runtime.framework().empty()) labelled.push_back(runtime);
  }
  return labelled;
}

Runtime Client::runtime(const std::string& name) const {
  check_object_name(name, "runtime");
  if (std::optional<Runtime> found = backend_->runtime(name)) return *std::move(found);
  throw NameError("there is no runtime {} {}; there are: {}", name, place(), listed(runtimes()));
}

Runtime Client::runtime_for(const Trainer& trainer, const std::string& name) const {
  const std::string wanted = fmt::to_string(fmt::join(trainer.frameworks, " or "));
  if (!name.empty()) {
    Runtime chosen = runtime(name);
    if (wanted.empty() || std::ranges::count(trainer.frameworks, chosen.framework()) > 0) return chosen;
    throw InputError("{} needs a runtime for {}, and {} is for {:?}", trainer.name, wanted, name, chosen.framework());
  }
  const std::vector<Runtime> all = runtimes();
  if (wanted.empty()) throw InputError("name a runtime or a framework; there are: {}", listed(all));
  for (const std::string& framework : trainer.frameworks) {
    std::vector<Runtime> fitting;
    for (const Runtime& runtime : all) {
      if (runtime.framework() == framework) fitting.push_back(runtime);
    }
    if (fitting.size() == 1) return fitting[0];
    if (!fitting.empty()) throw InputError("several runtimes fit {}; name one of: {}", trainer.name, listed(fitting));
  }
  throw InputError("{} needs a runtime for {}, and there is none {}; there are: {}", trainer.name, wanted, place(),
                   listed(all));
}

Submission Client::check(const Request& request, const Runtime& runtime) const {
  Submission submission = make_submission(request, runtime);
  validate(submission);
  backend_->check(submission);
  if (runtime.framework() == "torchtune" &&
      label_of(runtime.manifest, "trainer.kubeflow.org/managed-by") == "runtimes-installer") {
    log::warn(
        "the runtime {} was last applied by Kubeflow's Helm chart, so it runs torchtune and not Graft; install "
        "Graft's in this namespace to hide it",
        runtime.name());
  }
  return submission;
}

std::string Client::submit(const Request& request, const Runtime& runtime) const {
  const Submission submission = check(request, runtime);
  backend_->create(submission);
  return submission.name();
}

std::vector<Job> Client::jobs(const std::string& runtime) const {
  std::multimap<std::string, Job> by_age;
  for (const Job& job : backend_->jobs()) {
    if (runtime.empty() || job.runtime.name() == runtime) by_age.emplace(job.created + job.name, job);
  }
  std::vector<Job> jobs;
  jobs.reserve(by_age.size());
  for (const auto& [age, job] : by_age) jobs.push_back(job);
  return jobs;
}

Job Client::job(const std::string& name) const {
  check_job_name(name);
  return backend_->job(name);
}

std::unique_ptr<Log> Client::log(const std::string& name, const std::string& step, bool follow) const {
  const Job found = job(name);
  for (const Step& each : found.steps) {
    if (each.name == step && each.status != "Pending") return backend_->log(found, each, follow);
  }
  if (const Words names = step_names(found); std::ranges::count(names, step) == 0)
    throw InputError("the job {} has no step {:?}; it has: {}", name, step, fmt::join(names, ", "));
  return follow ? std::make_unique<AwaitedLog>(*backend_, name, step) : nullptr;
}

std::vector<Event> Client::events(const std::string& name) const { return backend_->events(job(name)); }

Job Client::wait(const std::string& name, const Waiting& waiting) const {
  const std::string wanted = fmt::to_string(fmt::join(waiting.statuses, " or "));
  if (waiting.statuses.empty()) throw InputError("give a status to wait for");
  for (const std::string& status : waiting.statuses) {
    if (!among(status, {"Created", "Running", "Complete", "Failed"}))
      throw InputError("{:?} is not a status; they are Created, Running, Complete and Failed", status);
  }
  if (!(waiting.interval > 0 && waiting.interval < waiting.timeout))
    throw InputError("the polling interval is {}, but must be above 0 and below the timeout", waiting.interval);
  const auto start = std::chrono::steady_clock::now();
  const auto awaits = [&](const std::string& status) { return std::ranges::count(waiting.statuses, status) > 0; };
  while (true) {
    Job found = job(name);
    waiting.on_poll(found);
    if (awaits(found.status)) return found;
    if (found.status == "Failed")
      throw Error("the job {} is Failed{}{}", name, found.message.empty() ? "" : ": ", found.message);
    // A job can pass through a status between two polls.
    if (found.status == "Complete" ? awaits("Running") || awaits("Created") : awaits("Created")) return found;
    if (found.ended()) throw Error("the job {} is Complete, and will never be {}", name, wanted);
    const double left =
        waiting.timeout - std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    if (left <= 0)
      throw TimeoutError("the job {} is {}, and not {}, after {} s", name, found.status, wanted, waiting.timeout);
    waiting.sleep(std::min(waiting.interval, left));
  }
}

void Client::remove(const std::string& name, bool force) const {
  check_job_name(name);
  if (const std::string results = force ? "" : backend_->results_at_stake(name); !results.empty()) {
    throw InputError(
        "deleting the job {} would delete {}. Copy what you want to keep, and then delete it with {} (in Python, "
        "force=True)",
        name, results, spell("force"));
  }
  backend_->remove(name);
}

Json summary_of(const Job& job) {
  Json summary;
  summary["name"] = job.name;
  summary["status"] = job.status;
  summary["message"] = job.message;
  summary["creation_timestamp"] = job.created;
  summary["num_nodes"] = job.num_nodes;
  summary["runtime"] = job.runtime.summary();
  summary["workspace"] = job.workspace.empty() ? Json() : Json(job.workspace);
  summary["steps"] = Json::array();
  for (const Step& step : job.steps) {
    Json& entry = summary["steps"].emplace_back();
    entry["name"] = step.name;
    entry["status"] = step.status;
    entry["pod_name"] = step.pod_name;
    entry["device"] = step.device.kind;
    entry["device_count"] = step.device.count;
  }
  return summary;
}

Json summary_of(const Event& event) {
  Json summary;
  summary["event_time"] = event.time;
  summary["involved_object_kind"] = event.kind;
  summary["involved_object_name"] = event.object;
  summary["reason"] = event.reason;
  summary["message"] = event.message;
  return summary;
}

}  // namespace graft::jobs
