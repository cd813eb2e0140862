#include "jobs/status_report.h"

#include <fmt/chrono.h>
#include <pthread.h>

#include <algorithm>
#include <cmath>
#include <condition_variable>
#include <csignal>
#include <ctime>
#include <limits>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/process.h"
#include "base/progress.h"
#include "net/http_client.h"

namespace graft::jobs {
namespace {

// Both values are those of Kubeflow's SDK. Each report is a write to the cluster's API server.
constexpr auto kInterval = std::chrono::seconds(5);
constexpr int kTimeoutSeconds = 5;

// The server replaces its whole record with each report, so this keeps the newest value of everything.
class Status {
 public:
  explicit Status(int64_t steps) : steps_(steps) { metrics_["total_steps"] = std::to_string(steps); }

  void record(const Json& line) {
    for (const char* name : {"loss", "eval_loss", "test_loss", "lr", "grad_norm"}) {
      if (!line.contains(name)) continue;
      metrics_[name] = line[name].is_number() ? fmt::format("{:.6g}", line[name].get<double>()) : "nan";
    }
    step_ = line.value("step", step_);
    metrics_["step"] = std::to_string(step_);
    const double seconds = line.value("seconds", 0.0);
    if (seconds <= 0) return;
    metrics_["tokens_per_second"] = fmt::format("{:.0f}", line.value("tokens", 0.0) / seconds);

    // The estimate uses wall time, so that validation and checkpoints count. It starts at this process's first step, so
    // that loading doesn't.
    if (steps_timed_++ == 0) start_ = watch_.seconds() - seconds;
    seconds_left_ =
        (watch_.seconds() - start_) / static_cast<double>(steps_timed_) * static_cast<double>(steps_ - step_);
  }

  void finish() {
    finished_ = true;
    seconds_left_ = 0;
  }

  std::string body() const {
    const std::time_t now = std::time(nullptr);
    Json status = {
        {"lastUpdatedTime", fmt::format("{:%FT%TZ}", fmt::gmtime(now))},
        {"progressPercentage", finished_ ? 100 : std::min<int64_t>(100 * step_ / std::max<int64_t>(steps_, 1), 99)}};
    if (seconds_left_) {
      const double most = std::numeric_limits<int32_t>::max();
      status["estimatedRemainingSeconds"] = std::lround(std::clamp(*seconds_left_, 0.0, most));
    }
    for (const auto& [name, value] : metrics_) status["metrics"].push_back({{"name", name}, {"value", value}});
    return Json{{"trainerStatus", status}}.dump();
  }

 private:
  int64_t steps_;
  int64_t step_ = 0;
  int64_t steps_timed_ = 0;
  Stopwatch watch_;
  double start_ = 0;
  std::optional<double> seconds_left_;
  bool finished_ = false;
  std::map<std::string, std::string> metrics_;
};

struct Server {
  std::string url = environment()["KUBEFLOW_TRAINER_SERVER_URL"];
  std::string authority_file = environment()["KUBEFLOW_TRAINER_SERVER_CA_CERT"];
  std::string token_file = environment()["KUBEFLOW_TRAINER_SERVER_TOKEN"];

  // The kubelet replaces the token every hour. Messages leave the path out, in case it was set to a token itself.
  std::string token() const try {
    std::string text = read_file(token_file);
    std::erase_if(text, [](unsigned char c) { return c <= ' '; });
    return text;
  } catch (const InputError&) {
    throw Error("KUBEFLOW_TRAINER_SERVER_TOKEN must name a file that can be read");
  }

  void post(const std::string& body) const {
    if (!url.starts_with("https://")) throw Error("KUBEFLOW_TRAINER_SERVER_URL must start with https://");
    // The server is inside the cluster, whereas a pod's proxy leads out of it.
    net::HttpClient client({.server_authorities = {.file = authority_file}, .bypass_proxies = true});
    net::Response response = client.send({.method = "POST",
                                          .url = url,
                                          .headers = {"Content-Type: application/json"},
                                          .bearer_token = token(),
                                          .body = body,
                                          .total_seconds = kTimeoutSeconds});
    response.discard_body();
    if (response.failure() != net::Failure::kNone) throw Error("{}", response.failure_summary());
    if (response.status() / 100 != 2) throw Error("HTTP {}", response.status());
  }
};

void warn_of(const std::exception& error) {
  log::warn("progress can't be reported to Kubeflow ({}); training goes on", error.what());
}

}  // namespace

class StatusReport::Sender {
 public:
  Sender(Server server, int64_t steps)
      : server_(std::move(server)), status_(steps), thread_([this](const std::stop_token& stop) { run(stop); }) {}

  template <class Change>
  void change(Change apply) {
    const std::scoped_lock lock(mutex_);
    apply(status_);
    is_new_ = true;
    changed_.notify_one();
  }

 private:
  void run(const std::stop_token& stop) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);  // This includes SIGPIPE, which a closed connection raises.
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, [this] { return is_new_; })) {
      is_new_ = false;
      const Status status = status_;
      lock.unlock();
      send(status);
      lock.lock();
      changed_.wait_for(lock, stop, kInterval, [] { return false; });
    }
  }

  void send(const Status& status) try { server_.post(status.body()); } catch (const std::exception& error) {
    if (warned_.insert(error.what()).second) warn_of(error);
  }

  Server server_;
  std::set<std::string> warned_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  Status status_;
  bool is_new_ = false;
  std::jthread thread_;  // It is the last member, so it is joined before the others are destroyed.
};

StatusReport::StatusReport(int64_t steps) {
  try {
    if (Server server; !server.url.empty()) sender_ = std::make_unique<Sender>(std::move(server), steps);
  } catch (const std::system_error& error) {  // The pod has reached its limit on threads.
    warn_of(error);
  }
}

StatusReport::~StatusReport() = default;

void StatusReport::record(const Json& line) {
  if (sender_) sender_->change([&](Status& status) { status.record(line); });
}

void StatusReport::finish() {
  if (sender_) sender_->change([](Status& status) { status.finish(); });
}

}  // namespace graft::jobs
