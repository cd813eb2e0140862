#include "jobs/kubernetes/api.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "jobs/programs.h"
#include "net/url.h"

namespace graft::jobs {
namespace {

constexpr int kAttempts = 4;
constexpr int kThrottledAttempts = 10;  // client-go makes as many.
constexpr int64_t kLongestRetrySeconds = 120;
constexpr int kConnectSeconds = 15;
constexpr double kIdleSeconds = 75;  // An API server gives up on a request after 60 s.
constexpr int kPageSize = 250;

net::ClientOptions client_options(const Cluster& cluster, const Credentials& credentials) {
  return {.connect_seconds = kConnectSeconds,
          .server_authorities = {.pem = cluster.authority, .file = value_of(environment(), "SSL_CERT_FILE")},
          .client_certificate = credentials.certificate,
          .client_key = credentials.key,
          .tls_server_name = cluster.server_name,
          .proxy = cluster.proxy};
}

// A request that creates an object is repeated only if the server can't have received it.
bool is_retryable(const net::Request& request, const net::Response& response) {
  if (response.failure() == net::Failure::kNoConnection) return true;
  if (request.method == "POST" && request.url.find("dryRun=") == std::string::npos) return false;
  if (response.failure() == net::Failure::kNone) return response.status() >= 500;
  return response.failure() == net::Failure::kInterrupted;
}

// The wait doubles from 0.25 s after the first attempt, up to 8 s.
double backoff_seconds(int attempt) { return 0.125 * (1 << std::min(attempt, 6)); }

class StreamedLog final : public Log {
 public:
  explicit StreamedLog(net::Response response) : response_(std::move(response)) {}

  std::optional<std::string> read() override {
    if (const std::optional<std::string_view> bytes = response_.read()) return std::string(*bytes);
    if (response_.failure() != net::Failure::kNone) throw Error("the log was cut off: {}", response_.failure_details());
    return std::nullopt;
  }

 private:
  net::Response response_;
};

}  // namespace

std::string Api::describe_error(net::Response& response) const {
  if (response.status() == 401) return fmt::format("{} doesn't accept the credentials; sign in again", cluster_.server);
  const std::string message = text_at(Json::parse(response.read_all(), nullptr, false), "message");
  return fmt::format("{} answered {}{}{}", cluster_.server, response.status(), message.empty() ? "" : ": ", message);
}

net::Response Api::send(net::Request request, bool wait_for_body) {
  request.headers = {"Content-Type: application/json", "Accept: application/json, */*"};
  bool signed_in_again = false;
  for (int attempt = 1;; ++attempt) {
    // Each attempt has its own client, because a client certificate may be renewed and several threads may be here.
    const Credentials credentials = login_.credentials(cluster_);
    request.bearer_token = credentials.token;
    net::Response response = net::HttpClient(client_options(cluster_, credentials)).send(request);
    const int status = response.status();
    if (wait_for_body || status / 100 != 2) response.read_all();
    const bool has_failed = response.failure() != net::Failure::kNone;
    if (!has_failed && status / 100 == 2) return response;
    if (status == 401 && !cluster_.plugin.is_null() && !std::exchange(signed_in_again, true)) {
      login_.forget();
      continue;
    }
    const int64_t requested_wait = response.retry_after_seconds().value_or(0);
    const bool may_retry =
        status == 429 ? attempt < kThrottledAttempts : attempt < kAttempts && is_retryable(request, response);
    if (may_retry && requested_wait <= kLongestRetrySeconds) {
      if (requested_wait > 2) log::warn("{} is busy, and asks for {} s", cluster_.server, requested_wait);
      sleep_seconds(requested_wait > 0 ? static_cast<double>(requested_wait) : backoff_seconds(attempt));
    } else if (has_failed) {
      throw Error("{}: {}. Check the kubeconfig, or use the local back end", cluster_.server,
                  response.failure_details());
    } else {
      throw ApiError(status, describe_error(response));
    }
  }
}

Json Api::call(const std::string& method, const std::string& path, const Json& body) {
  net::Response response = send({.method = method,
                                 .url = cluster_.server + path,
                                 .body = body.is_null() ? "" : body.dump(),
                                 .idle_seconds = kIdleSeconds},
                                /*wait_for_body=*/true);
  Json reply = Json::parse(response.read_all(), nullptr, false);
  if (!reply.is_object()) throw Error("{} doesn't answer as a Kubernetes API server does", cluster_.server);
  return reply;
}

Json Api::list(const std::string& path, const std::string& label_selector) {
  const std::string first_page =
      fmt::format("{}?limit={}&labelSelector={}", path, kPageSize, net::percent_encode(label_selector));
  Json items = Json::array();
  std::string token;  // The server's token for the next page.
  do {
    const Json page = call("GET", token.empty() ? first_page : first_page + "&continue=" + net::percent_encode(token));
    for (const Json& item : at(page, "items")) items.push_back(item);
    token = text_at(page, "metadata/continue");
  } while (!token.empty());
  return items;
}

std::unique_ptr<Log> Api::stream(const std::string& path, bool follow) {
  net::Request request{.url = cluster_.server + path};
  if (!follow) request.idle_seconds = kIdleSeconds;
  return std::make_unique<StreamedLog>(send(std::move(request), /*wait_for_body=*/false));
}

}  // namespace graft::jobs
