// MLflow's REST API, version 2.0, with the variables that its own client reads.
#include <pthread.h>

#include <atomic>
#include <cmath>
#include <condition_variable>
#include <csignal>
#include <fstream>
#include <mutex>
#include <set>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/process.h"
#include "base/progress.h"
#include "net/base64.h"
#include "net/http_client.h"
#include "net/url.h"
#include "report/curves.h"
#include "tracking/tracker.h"

namespace graft::tracking {
namespace {

constexpr auto kInterval = std::chrono::seconds(2);
constexpr int kRequestSeconds = 30;
constexpr double kSecondsOfSilenceAtTheEnd = 3;
// The server's limits for one request.
constexpr size_t kMostMetrics = 900;
constexpr size_t kMostParameters = 100;
constexpr size_t kLongestParameter = 1500;  // In characters, each of which may take 4 of its 6,000 bytes.
constexpr const char* kIdTag = "graft.run_id";

int64_t milliseconds_now() {
  using namespace std::chrono;
  return duration_cast<milliseconds>(system_clock::now().time_since_epoch()).count();
}

Json entries_of(const Json& run, const char* kind) {
  return run.value("data", Json::object()).value(kind, Json::array());
}

class MlflowApi {
 public:
  // Once `is_ending` is set, a request is abandoned after a few seconds.
  explicit MlflowApi(const std::atomic<bool>& is_ending)
      : is_ending_(is_ending),
        client_({.server_authorities = {.file = variables["MLFLOW_TRACKING_SERVER_CERT_PATH"]}}) {}

  // Sends a GET if `body` is null. Returns null if there is no such thing. No message quotes the server's reply or its
  // address, which may hold a password.
  Json call(const std::string& route, const Json& body = nullptr) {
    std::string address = variables["MLFLOW_TRACKING_URI"];
    while (address.ends_with('/')) address.pop_back();
    const Stopwatch watch;
    net::Request request{.method = body.is_null() ? "GET" : "POST",
                         .url = fmt::format("{}/api/2.0/mlflow/{}", address, route),
                         .headers = {"Content-Type: application/json"},
                         .body = body.is_null() ? "" : body.dump(-1, ' ', false, Json::error_handler_t::replace),
                         .total_seconds = kRequestSeconds,
                         .is_abandoned = [&] { return is_ending_ && watch.seconds() > kSecondsOfSilenceAtTheEnd; }};
    if (const std::string& user = variables["MLFLOW_TRACKING_USERNAME"]; !user.empty()) {
      request.headers.push_back("Authorization: Basic " +
                                net::encode_base64(user + ":" + variables["MLFLOW_TRACKING_PASSWORD"]));
    } else {
      request.bearer_token = variables["MLFLOW_TRACKING_TOKEN"];
    }
    net::Response response = client_.send(request);
    Json reply = Json::parse(response.read_all(), nullptr, /*allow_exceptions=*/false);
    is_silent = response.failure() == net::Failure::kTimeout;
    if (response.failure() != net::Failure::kNone) throw Error("{}", response.failure_summary());
    if (reply.is_object() && reply.value("error_code", Json()) == "RESOURCE_DOES_NOT_EXIST" && body.is_null())
      return nullptr;
    if (response.status() != 200 || !reply.is_object()) throw Error("HTTP {}", response.status());
    return reply;
  }

  Variables variables = environment();
  bool is_silent = false;  // Whether the last request timed out.

 private:
  const std::atomic<bool>& is_ending_;
  net::HttpClient client_;
};

class Mlflow final : public Tracker {
 public:
  explicit Mlflow(TrackedRun run)
      : run_(std::move(run)), thread_([this](const std::stop_token& stop) { follow(stop); }) {}
  Mlflow(const Mlflow&) = delete;
  Mlflow& operator=(const Mlflow&) = delete;
  ~Mlflow() override { is_ending_ = true; }

  void mark_finished() override { is_finished_ = true; }

 private:
  void follow(const std::stop_token& stop) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);  // This includes SIGPIPE, which a closed connection raises.
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any never;
    while (!stop.stop_requested()) {
      attempt(/*is_last=*/false);
      never.wait_for(lock, stop, kInterval, [] { return false; });
    }
    if (api_.is_silent || !attempt(/*is_last=*/true))
      log::warn("MLflow lacks some of this run's metrics; resuming the run, even if it is finished, sends them");
  }

  bool attempt(bool is_last) {
    try {
      if (remote_id_.empty()) open();
      send_metrics();
      if (is_last) set_status(remote_id_, is_finished_ ? "FINISHED" : "KILLED");
      return true;
    } catch (const Error& error) {
      warn(error.what());
    } catch (const std::exception&) {
      warn("its reply was not understood");
    }
    return false;
  }

  void warn(const std::string& cause) {
    if (warned_.insert(cause).second) log::warn("MLflow can't be reported to ({}); training goes on", cause);
  }

  void set_status(const std::string& id, std::string_view status) {
    Json change = {{"run_id", id}, {"status", status}};
    if (status != "RUNNING") change["end_time"] = milliseconds_now();
    api_.call("runs/update", change);
  }

  std::string experiment() {
    if (const std::string& id = api_.variables["MLFLOW_EXPERIMENT_ID"]; !id.empty()) return id;
    const std::string name = api_.variables["MLFLOW_EXPERIMENT_NAME"];
    if (name.empty()) return "0";
    const Json found = api_.call("experiments/get-by-name?experiment_name=" + net::percent_encode(name));
    return (found.is_null() ? api_.call("experiments/create", {{"name", name}}) : found.at("experiment"))
        .at("experiment_id");
  }

  Json find_or_create_run() {
    if (const std::string& id = api_.variables["MLFLOW_RUN_ID"]; !id.empty()) {
      const Json found = api_.call("runs/get?run_id=" + net::percent_encode(id));
      if (found.is_null()) throw Error("it has no run with that MLFLOW_RUN_ID");
      return found.at("run");
    }
    const std::string id = experiment();
    const Json found = api_.call("runs/search", {{"experiment_ids", Json::array({id})},
                                                 {"filter", fmt::format("tags.`{}` = '{}'", kIdTag, run_.id)}});
    if (!found.value("runs", Json()).empty()) return found["runs"][0];
    const Json tags = Json::array({{{"key", kIdTag}, {"value", run_.id}}});
    return api_
        .call("runs/create",
              {{"experiment_id", id}, {"run_name", run_.name}, {"start_time", milliseconds_now()}, {"tags", tags}})
        .at("run");
  }

  // A parameter can't change, so a setting that differs on resuming becomes a tag.
  void open() {
    const Json remote = find_or_create_run();
    const std::string id = remote.at("info").at("run_id");
    for (const Json& metric : entries_of(remote, "metrics")) last_steps_[metric.at("key")] = metric.value("step", 0);
    std::map<std::string, std::string> earlier;
    for (const Json& parameter : entries_of(remote, "params"))
      earlier[parameter.at("key")] = parameter.value("value", "");
    Json batch;
    size_t count = 0;
    const auto flush = [&] {
      batch["run_id"] = id;
      api_.call("runs/log-batch", std::exchange(batch, {}));
    };
    for (const auto& [key, whole] : run_.settings.items()) {
      const std::string value = fmt::format("{:.{}}", whole.get<std::string>(), kLongestParameter);
      if (earlier.contains(key) && earlier[key] == value) continue;
      batch[earlier.contains(key) ? "tags" : "params"].push_back({{"key", key}, {"value", value}});
      if (++count % kMostParameters == 0) flush();
    }
    if (!batch.is_null()) flush();
    set_status(id, "RUNNING");
    remote_id_ = id;
  }

  void add_metrics(const Json& line, Json& metrics) const {
    const auto step = line.at("step").get<int64_t>();
    for (const report::Curve& curve : report::curves_for(line)) {
      const std::optional<double> value = curve.value_in(line);
      if (!value || (last_steps_.contains(curve.tag) && step <= last_steps_.at(curve.tag))) continue;
      metrics.push_back({{"key", curve.tag},
                         {"value", std::isfinite(*value) ? Json(*value) : Json("NaN")},
                         {"timestamp", milliseconds_now()},
                         {"step", step}});
    }
  }

  void send_metrics() {
    std::ifstream file(run_.folder / "metrics.jsonl");
    for (file.seekg(sent_bytes_); file.good();) {
      Json metrics = Json::array();
      int64_t end = sent_bytes_;
      // A line without its newline is still being written.
      for (std::string line; metrics.size() < kMostMetrics && std::getline(file, line) && !file.eof();) {
        add_metrics(Json::parse(line), metrics);
        end += std::ssize(line) + 1;
      }
      if (!metrics.empty()) api_.call("runs/log-batch", {{"run_id", remote_id_}, {"metrics", metrics}});
      sent_bytes_ = end;
    }
  }

  TrackedRun run_;
  std::atomic<bool> is_ending_ = false, is_finished_ = false;
  // Only the thread uses these.
  MlflowApi api_{is_ending_};
  std::string remote_id_;
  std::map<std::string, int64_t> last_steps_;  // The last step that the server had of each curve, at the start.
  int64_t sent_bytes_ = 0;
  std::set<std::string> warned_;
  std::jthread thread_;  // It is the last member, so it is joined before the others are destroyed.
};

}  // namespace

void check_mlflow() {
  const std::string address = environment()["MLFLOW_TRACKING_URI"];
  if (!address.starts_with("http://") && !address.starts_with("https://"))
    throw InputError("set MLFLOW_TRACKING_URI to the http:// or https:// address of an MLflow server");
}

std::unique_ptr<Tracker> start_mlflow(TrackedRun run) { return std::make_unique<Mlflow>(std::move(run)); }

}  // namespace graft::tracking
