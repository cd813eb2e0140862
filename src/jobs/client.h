// The SDK's TrainerClient: what `graft job` and the Python module share.
#pragma once

#include <functional>

#include "jobs/backend.h"
#include "jobs/kubernetes/config.h"
#include "jobs/local/backend.h"
#include "jobs/programs.h"

namespace graft::jobs {

class TimeoutError : public Error {
 public:
  using Error::Error;
};

struct ClientConfig {
  std::string backend = "auto";  // "local", "kubernetes", or "auto": Kubernetes if a cluster is configured.
  ClusterChoice cluster;
  LocalConfig local;
};

struct Waiting {
  Words statuses = {"Complete"};
  double timeout = 600;
  double interval = 2;
  std::function<void(const Job&)> on_poll = [](const Job&) {};
  std::function<void(double)> sleep = sleep_seconds;
};

class Client {
 public:
  explicit Client(const ClientConfig& config);
  explicit Client(std::unique_ptr<Backend> backend) : backend_(std::move(backend)) {}

  std::string place() const { return backend_->place(); }
  std::vector<Runtime> runtimes() const;
  Runtime runtime(const std::string& name) const;
  // Returns the named runtime, which must fit the trainer. With no name, exactly one runtime must fit.
  Runtime runtime_for(const Trainer& trainer, const std::string& name) const;

  Submission check(const Request& request, const Runtime& runtime) const;    // Creates nothing.
  std::string submit(const Request& request, const Runtime& runtime) const;  // Returns the job's name.

  std::vector<Job> jobs(const std::string& runtime = "") const;
  Job job(const std::string& name) const;
  // If the step hasn't started, this returns null; or with `follow`, a log that waits for it to start.
  std::unique_ptr<Log> log(const std::string& name, const std::string& step, bool follow) const;
  std::vector<Event> events(const std::string& name) const;
  Job wait(const std::string& name, const Waiting& waiting) const;  // Fails if the job ends in another status.
  // Without `force`, a job that may hold the only copy of a result is left as it is, and that is an InputError.
  void remove(const std::string& name, bool force) const;

 private:
  std::unique_ptr<Backend> backend_;
};

// These return the JSON that `graft job` prints and that the Python module reads.
Json summary_of(const Job& job);
Json summary_of(const Event& event);

}  // namespace graft::jobs
