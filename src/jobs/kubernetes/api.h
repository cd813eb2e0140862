// Requests to a Kubernetes API server, with its conventions for retries, errors and paged lists.
#pragma once

#include "base/error.h"
#include "jobs/backend.h"
#include "jobs/kubernetes/login.h"
#include "net/http_client.h"

namespace graft::jobs {

// The server answered with a status other than 2xx.
class ApiError : public Error {
 public:
  ApiError(int code, const std::string& message) : Error("{}", message), status(code) {}
  int status;
};

class Api {
 public:
  explicit Api(Cluster cluster) : cluster_(std::move(cluster)) {}

  const Cluster& cluster() const { return cluster_; }

  // A path includes its query.
  Json call(const std::string& method, const std::string& path, const Json& body = nullptr);
  Json list(const std::string& path, const std::string& label_selector = "");  // Returns the items of every page.
  // With `follow`, the stream has no idle timeout, because a followed log may be silent for any time.
  std::unique_ptr<Log> stream(const std::string& path, bool follow);

 private:
  // Adds the credentials, and retries where that is safe. With `wait_for_body`, a broken body is also retried.
  net::Response send(net::Request request, bool wait_for_body);
  std::string describe_error(net::Response& response) const;

  Cluster cluster_;
  Login login_;
};

}  // namespace graft::jobs
