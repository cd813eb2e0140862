#include "jobs/local/backend.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <cstring>

#include "base/log.h"
#include "jobs/local/runtimes.h"
#include "jobs/local/supervisor.h"
#include "jobs/programs.h"

namespace graft::jobs {
namespace {

constexpr int64_t kMostLocalNodes = 256;

int free_port() {
  const Descriptor probe(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  auto* any = reinterpret_cast<sockaddr*>(&address);
  if (bind(probe.number(), any, size) != 0 || getsockname(probe.number(), any, &size) != 0)
    throw Error("no port is free on 127.0.0.1: {}", std::strerror(errno));
  return ntohs(address.sin_port);
}

bool is_supervised(const JobFolder& folder) {
  const Descriptor lock(open(folder.lock().c_str(), O_RDONLY | O_CLOEXEC));
  return lock && flock(lock.number(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

Json read_record(const JobFolder& folder) {
  if (!fs::exists(folder.record()))
    throw NameError("there is no job {} on this machine", folder.path.filename().string());
  Json record = read_json(folder.record());
  if (number_at(record, "version") != JobFolder::kVersion) {
    throw InputError("{}: has version {}, and this Graft reads {}; use the one that made it", folder.record().string(),
                     at(record, "version").dump(), JobFolder::kVersion);
  }
  return record;
}

Job read_job(const JobFolder& folder) {
  // The lock is checked before the record is read, so if the supervisor is gone, the record is its final one.
  const bool is_new = !fs::exists(folder.record());
  const bool supervised = is_new || is_supervised(folder);
  const Json record = read_record(folder);
  Job job{.name = folder.path.filename(),
          .runtime = {at(record, "runtime")},
          .num_nodes = number_at(record, "num_nodes").value_or(1),
          .created = text_at(record, "created"),
          .status = text_at(record, "status"),
          .message = text_at(record, "message"),
          .workspace = folder.workspace()};
  if (!job.ended() && !supervised) {
    job.status = "Failed";
    job.message = "its supervisor was killed, or the machine was restarted";
  }
  for (const Json& entry : at(record, "steps")) {
    Step step{text_at(entry, "name"), text_at(entry, "status")};
    step.pod_name = fmt::format("{}-{}", job.name, step.name);
    if (step.status == "Running" && job.ended()) step.status = "Failed";
    if (step.name.starts_with(kNode)) step.device = device_of(at(record, "job/spec/trainer/resourcesPerNode"));
    job.steps.push_back(step);
  }
  return job;
}

// Whether this is one of the files that a run writes from its first step on: settings, metrics and logs, but no
// weights.
bool is_run_bookkeeping(const fs::path& file) {
  const std::string name = file.filename();
  return name.starts_with('.') || name.starts_with("events.out.tfevents") || file.parent_path().filename() == "logs" ||
         among(name, {"run.yaml", "metrics.jsonl", "torchtune_config.yaml"});
}

class FileLog final : public Log {
 public:
  FileLog(JobFolder folder, std::string step, bool follow)
      : folder_(std::move(folder)), step_(std::move(step)), follow_(follow), file_(folder_.log(step_), O_RDONLY) {}

  std::optional<std::string> read() override {
    std::string bytes(1 << 16, '\0');
    const ssize_t count = TEMP_FAILURE_RETRY(::read(file_.descriptor(), bytes.data(), bytes.size()));
    if (count > 0) return bytes.substr(0, count);
    if (!follow_) return std::nullopt;
    follow_ = is_running();  // After the step ends, further reads still get what it wrote last.
    if (follow_) sleep_seconds(0.2);
    return "";
  }

 private:
  bool is_running() const try {
    for (const Step& step : read_job(folder_).steps) {
      if (step.name == step_) return step.status == "Running";
    }
    return false;
  } catch (const InputError&) {  // The job has been deleted.
    return false;
  }

  JobFolder folder_;
  std::string step_;
  bool follow_;
  File file_;
};

class LocalBackend final : public Backend {
 public:
  explicit LocalBackend(LocalConfig config) : config_(std::move(config)) {
    const Variables variables = environment();
    const std::string state = value_of(variables, "XDG_STATE_HOME", value_of(variables, "HOME", ".") + "/.local/state");
    root_ = fs::absolute(config_.folder.empty() ? value_of(variables, "GRAFT_JOBS", state + "/graft/jobs")
                                                : config_.folder);
  }

  std::string place() const override { return "on this machine"; }

  std::vector<Runtime> runtimes() override { return local_runtimes(root_); }

  std::optional<Runtime> runtime(const std::string& name) override {
    for (const Runtime& runtime : runtimes()) {
      if (runtime.name() == name) return runtime;
    }
    return std::nullopt;
  }

  void check(const Submission& submission) override {
    if (fs::exists(folder_of(submission.name()).path)) throw taken(submission.name());
    if (!at(submission.job, "spec/runtimePatches").is_null())
      throw InputError("a runtime patch changes pods, and the local back end has none; leave it out");
    if (submission.num_nodes() > kMostLocalNodes)
      throw InputError("num_nodes is {}, but this machine stands in for at most {}", submission.num_nodes(),
                       kMostLocalNodes);
    for (const Pod& pod : local_pods(submission, machine_for(submission))) command_from(pod.command, pod.variables);
  }

  void create(const Submission& submission) override {
    const Machine machine = machine_for(submission);
    const JobFolder& folder = machine.folder;
    const std::vector<Pod> pods = local_pods(submission, machine);
    if (submission.trainer().contains("image"))
      log::warn("the image is not used: the job runs this machine's programs");
    fs::create_directories(root_);
    if (mkdir(folder.path.c_str(), S_IRWXU) != 0) {  // Logs are as private as a pod's.
      if (errno == EEXIST) throw taken(submission.name());
      throw Error("{}: can't be made: {}", folder.path.string(), std::strerror(errno));
    }
    try {
      fs::create_directory(folder.scratch());
      fs::create_directory(folder.workspace());
      if (submission.runtime.policy() == "mpi")
        write_file(folder.hostfile(),
                   fmt::format("localhost slots={}\n", submission.num_nodes() * mpi_slots(submission)));
      start_supervisor(config_.supervisor, folder, first_record(submission, pods), pods, config_.keep_packages);
    } catch (...) {
      fs::remove_all(folder.path);
      throw;
    }
  }

  std::vector<Job> jobs() override {
    std::vector<Job> jobs;
    if (!fs::is_directory(root_)) return jobs;
    for (const auto& entry : fs::directory_iterator(root_)) {
      try {
        if (const JobFolder folder{entry.path()}; fs::exists(folder.record())) jobs.push_back(read_job(folder));
      } catch (const InputError& error) {
        log::warn("{}", error.what());
      }
    }
    return jobs;
  }

  Job job(const std::string& name) override { return read_job(folder_of(name)); }

  void remove(const std::string& name) override {
    const JobFolder folder = folder_of(name);
    // A client that was killed while creating the job leaves a scratch folder but no record. Any other folder without a
    // record isn't a job's, and must not be deleted.
    if (!fs::exists(folder.scratch()) && !(fs::exists(folder.lock()) && fs::exists(folder.record())))
      throw NameError("there is no job {} on this machine", name);
    if (is_supervised(folder)) stop(folder);
    fs::remove_all(folder.path);
  }

  // What the initializers fetched can be fetched again. A job that didn't complete may still have checkpoints.
  std::string results_at_stake(const std::string& name) override {
    const JobFolder folder = folder_of(name);
    const fs::path output = folder.workspace() / "output";
    if (!fs::exists(folder.record()) || !fs::exists(output)) return "";
    const bool is_complete = text_at(read_record(folder), "status") == "Complete";
    bool has_result = !fs::is_directory(output);
    std::error_code changed;  // A running job may rename a folder meanwhile.
    for (fs::recursive_directory_iterator entry(output, changed), end; !has_result && entry != end;) {
      has_result = !entry->is_directory(changed) && (is_complete || !is_run_bookkeeping(entry->path()));
      entry.increment(changed);
    }
    return has_result || changed ? fmt::format("what it wrote in {}", output.string()) : "";
  }

  std::unique_ptr<Log> log(const Job& job, const Step& step, bool follow) override {
    return std::make_unique<FileLog>(folder_of(job.name), step.name, follow);
  }

  std::vector<Event> events(const Job& job) override {
    const Json record = read_record(folder_of(job.name));
    std::vector<Event> events;
    for (const Json& event : at(record, "events")) {
      events.push_back({text_at(event, "time"), text_at(event, "kind"), text_at(event, "object"),
                        text_at(event, "reason"), text_at(event, "message")});
    }
    return events;
  }

 private:
  JobFolder folder_of(const std::string& name) const { return {root_ / name}; }

  static NameError taken(const std::string& name) {
    return NameError("there is a job {} on this machine already; delete it, or choose another name", name);
  }

  Machine machine_for(const Submission& submission) const {
    Machine machine{folder_of(submission.name()), free_port(), environment()};
    if (!config_.programs.empty())
      machine.inherited["PATH"] = config_.programs + ":" + value_of(machine.inherited, "PATH", "/usr/bin:/bin");
    return machine;
  }

  static Json first_record(const Submission& submission, const std::vector<Pod>& pods) {
    Json record;
    record["version"] = JobFolder::kVersion;
    record["job"] = submission.job;
    record["runtime"] = submission.runtime.manifest;
    record["num_nodes"] = submission.num_nodes();
    record["status"] = "Created";
    for (const Pod& pod : pods) {
      Json& step = record["steps"].emplace_back();
      step["name"] = pod.step;
      step["status"] = "Pending";
    }
    return record;
  }

  // Call it only while the lock is held, which proves that the recorded process id is still the supervisor's.
  static void stop(const JobFolder& folder) {
    const Json record = read_record(folder);
    if (const std::string host = text_at(record, "host"); host != host_name())
      throw InputError("the job runs on {}; delete it there", host);
    const auto supervisor = static_cast<pid_t>(number_at(record, "supervisor").value_or(0));
    if (supervisor > 1) kill(supervisor, SIGTERM);
    constexpr int kPollsASecond = 20;
    for (int polls = 2 * kGraceSeconds * kPollsASecond; is_supervised(folder); --polls) {
      if (polls == 0) throw Error("the job's supervisor, process {}, doesn't stop; kill it", supervisor);
      sleep_seconds(1.0 / kPollsASecond);
    }
  }

  LocalConfig config_;
  fs::path root_;
};

}  // namespace

std::unique_ptr<Backend> local_backend(LocalConfig config) { return std::make_unique<LocalBackend>(std::move(config)); }

}  // namespace graft::jobs
