#include "jobs/local/supervisor.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstring>
#include <ctime>

#include "base/error.h"
#include "jobs/programs.h"

namespace graft::jobs {
namespace {

using Clock = std::chrono::steady_clock;

std::string time_now() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%FT%TZ", gmtime_r(&now, &parts))};
}

// Inherited variables need not be UTF-8, so they travel as lists of bytes.
Json as_bytes(const std::string& text) {
  Json bytes = Json::array();
  for (const char byte : text) bytes.push_back(int64_t{byte});
  return bytes;
}

std::string from_bytes(const Json& bytes) {
  std::string text;
  for (const Json& byte : bytes) text += static_cast<char>(byte.get<int64_t>());
  return text;
}

sigset_t awaited_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGTERM, SIGINT, SIGCHLD}) sigaddset(&signals, signal);
  return signals;
}

std::vector<pid_t> own_children() {
  std::vector<pid_t> children;
  for (const auto& entry : fs::directory_iterator("/proc")) {
    const auto id = static_cast<pid_t>(std::strtol(entry.path().filename().c_str(), nullptr, 10));
    siginfo_t unused{};
    if (id > 0 && waitid(P_PID, id, &unused, WEXITED | WNOHANG | WNOWAIT) == 0) children.push_back(id);
  }
  return children;
}

// Launchers put their workers in new sessions, so killing a process group isn't enough. The supervisor is a subreaper:
// each orphan becomes its child, and is killed in the next round.
void end_descendants() {
  for (auto children = own_children(); !children.empty(); children = own_children()) {
    for (const pid_t child : children) kill(child, SIGKILL);
    for (const pid_t child : children) TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0));
  }
}

class Supervisor {
 public:
  explicit Supervisor(const Json& job_spec)
      : folder_{text_at(job_spec, "folder")},
        keep_packages_(at(job_spec, "keep_packages") == true),
        record_(at(job_spec, "record")) {
    for (const Json& given : at(job_spec, "pods")) {
      Pod pod{text_at(given, "step"), at(given, "initializes") == true, words_at(given, "command")};
      for (const Json& pair : at(given, "variables")) pod.variables[from_bytes(pair[0])] = from_bytes(pair[1]);
      pods_.push_back(std::move(pod));
    }
  }

  void announce() {
    record_["created"] = time_now();
    record_["host"] = host_name();
    record_["supervisor"] = getpid();
    note("TrainJob", "", "Created", "The job was created");
  }

  void run() {
    if (const auto seconds = number_at(record_, "job/spec/activeDeadlineSeconds"))
      deadline_ = Clock::now() + std::chrono::seconds(std::min<int64_t>(*seconds, 1LL << 32));
    try {
      run_stage(true);
      run_stage(false);
    } catch (const std::exception& error) {
      if (failure_.empty()) failure_ = error.what();
    }
    running_.clear();
    end_descendants();
    if (std::error_code ignored; !keep_packages_) fs::remove_all(folder_.scratch(), ignored);
    const std::string status = failure_.empty() ? "Complete" : "Failed";
    record_["status"] = status;
    record_["message"] = failure_;
    note("TrainJob", "", status, failure_.empty() ? "The job is complete" : failure_);
  }

 private:
  void note(std::string_view kind, const std::string& step, const std::string& reason, const std::string& message) {
    const std::string name = text_at(record_, "job/metadata/name");
    Json& event = record_["events"].emplace_back();
    event["time"] = time_now();
    event["kind"] = kind;
    event["object"] = step.empty() ? name : fmt::format("{}-{}", name, step);
    event["reason"] = reason;
    event["message"] = message;
    write_json(folder_.record(), record_);
  }

  void set_status(size_t pod, const std::string& status, const std::string& message) {
    record_["steps"][pod]["status"] = status;
    note("Pod", pods_[pod].step, status == "Running" ? "Started" : status, message);
    if (status == "Failed") fail(message);
  }

  void start(size_t index) {
    const Pod& pod = pods_[index];
    File log(folder_.log(pod.step), O_WRONLY | O_CREAT | O_APPEND);
    try {
      ChildProcess::Command command = command_from(pod.command, pod.variables);
      command.output = command.errors = log.descriptor();
      running_.try_emplace(index, command);
    } catch (const Error& error) {
      log.write(fmt::format("{}\n", error.what()));
      return set_status(index, "Failed", fmt::format("{} can't start: {}", pod.step, error.what()));
    }
    set_status(index, "Running", fmt::format("{} started", pod.step));
  }

  // The first failure is the job's, and stops the other pods.
  void fail(const std::string& cause) {
    if (!failure_.empty()) return;
    failure_ = cause;
    for (const auto& [pod, process] : running_) process.send(SIGTERM);
    deadline_ = Clock::now() + std::chrono::seconds(kGraceSeconds);
  }

  void collect() {
    for (auto entry = running_.begin(); entry != running_.end();) {
      const size_t pod = entry->first;
      const std::optional<ChildProcess::End> end = entry->second.end();
      entry = end ? running_.erase(entry) : std::next(entry);
      if (!end) continue;
      const std::string how = end->signal != 0 ? fmt::format("was ended by signal {}", end->signal)
                                               : fmt::format("ended with status {}", end->status);
      set_status(pod, end->status == 0 ? "Succeeded" : "Failed", fmt::format("{} {}", pods_[pod].step, how));
    }
  }

  void run_stage(bool initializers) {
    for (size_t pod = 0; pod < pods_.size() && failure_.empty(); ++pod) {
      if (pods_[pod].initializes == initializers) start(pod);
    }
    if (!initializers && failure_.empty()) {
      record_["status"] = "Running";
      write_json(folder_.record(), record_);
    }
    const sigset_t signals = awaited_signals();
    for (collect(); !running_.empty(); collect()) {
      const timespec pause{.tv_sec = 0, .tv_nsec = 200'000'000};
      const int signal = sigtimedwait(&signals, nullptr, &pause);
      if (signal == SIGTERM || signal == SIGINT) fail("it was stopped");
      if (Clock::now() < deadline_) continue;
      if (failure_.empty()) {
        fail("it ran past its deadline");
      } else {
        for (const auto& [pod, process] : running_) process.send(SIGKILL);
      }
    }
  }

  JobFolder folder_;
  bool keep_packages_;
  Json record_;
  std::vector<Pod> pods_;
  std::map<size_t, ChildProcess> running_;
  Clock::time_point deadline_ = Clock::time_point::max();  // After a failure, it is the end of the grace period.
  std::string failure_;
};

// `status_pipe` is closed once the job has a record. If that fails, the reason is written to it first.
[[noreturn]] void run_detached(const Json& job_spec, Descriptor status_pipe) {
  try {
    setsid();
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    const sigset_t signals = awaited_signals();
    sigprocmask(SIG_SETMASK, &signals, nullptr);
    // Pods would inherit what the client or its interpreter ignores.
    for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGPIPE, SIGXFSZ}) std::signal(signal, SIG_DFL);
    const File lock(JobFolder{text_at(job_spec, "folder")}.lock(), O_RDWR | O_CREAT);
    lock.try_lock();
    Supervisor supervisor(job_spec);
    supervisor.announce();
    const Descriptor null = Descriptor::null();
    for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) dup2(null.number(), stream);
    status_pipe = Descriptor();
    supervisor.run();
  } catch (const std::exception& error) {
    _exit(write(status_pipe.number(), error.what(), std::strlen(error.what())) < 0 ? 2 : 1);
  }
  _exit(0);
}

}  // namespace

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

void start_supervisor(const Words& program, const JobFolder& folder, const Json& record, const std::vector<Pod>& pods,
                      bool keep_packages) {
  Json job_spec;
  job_spec["folder"] = folder.path.string();
  job_spec["keep_packages"] = keep_packages;
  job_spec["record"] = record;
  for (const Pod& pod : pods) {
    Json& entry = job_spec["pods"].emplace_back();
    entry["step"] = pod.step;
    entry["initializes"] = pod.initializes;
    entry["command"] = pod.command;
    for (const auto& [name, value] : pod.variables)
      entry["variables"].push_back(Json::array({as_bytes(name), as_bytes(value)}));
  }
  const std::string text = job_spec.dump();
  const Descriptor input = Descriptor::in_memory();
  if (pwrite(input.number(), text.data(), text.size(), 0) != std::ssize(text)) throw Error("out of memory");
  const Descriptor output = Descriptor::in_memory();
  ChildProcess::Command command = command_from(program, environment());
  command.input = input.number();
  command.output = command.errors = output.number();
  if (run_to_end(command) != 0) throw Error("the job's supervisor didn't start: {}", output.contents());
}

void supervise() {
  const Json job_spec = Json::parse(Descriptor::copy_of(STDIN_FILENO).contents(), nullptr, false);
  if (!job_spec.is_object()) throw InputError("the supervisor is started by the client, not by hand");
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw Error("no pipe: {}", std::strerror(errno));
  const Descriptor reading(ends[0]);
  Descriptor writing(ends[1]);
  const pid_t copy = fork();
  if (copy < 0) throw Error("no process: {}", std::strerror(errno));
  if (copy == 0) run_detached(job_spec, std::move(writing));
  writing = Descriptor();
  std::array<char, 1024> reason{};
  if (TEMP_FAILURE_RETRY(read(reading.number(), reason.data(), reason.size() - 1)) > 0)
    throw Error("{}", reason.data());
}

}  // namespace graft::jobs
