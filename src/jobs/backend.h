// The interface of a back end, which runs jobs: this machine or Kubernetes.
#pragma once

#include <memory>

#include "base/error.h"
#include "jobs/resources.h"
#include "jobs/submission.h"

namespace graft::jobs {

// A job or a runtime doesn't exist, or a new job's name is already taken.
class NameError : public InputError {
 public:
  using InputError::InputError;
};

// A job is Created, Running, Complete or Failed. A step has a pod's phase: Pending, Running, Succeeded or Failed.
struct Step {
  std::string name;  // "dataset-initializer", "model-initializer" or "node-N".
  std::string status;
  std::string pod_name;
  Device device;
};

struct Job {
  std::string name;
  Runtime runtime;  // If the runtime has since been deleted, this has only its name and kind.
  int64_t num_nodes = 1;
  std::string created;  // All times are in RFC 3339's format.
  std::string status = "Created";
  std::string message;  // Why it failed.
  std::vector<Step> steps;
  std::string workspace;  // On the local back end, the folder that stands for /workspace.

  bool ended() const { return status == "Complete" || status == "Failed"; }
};

struct Event {
  std::string time;
  std::string kind;
  std::string object;
  std::string reason;
  std::string message;
};

class Log {
 public:
  virtual ~Log() = default;
  // Returns the next bytes, or nothing at the end. It waits for less than a second, so they may be empty.
  virtual std::optional<std::string> read() = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string place() const = 0;  // "on this machine"
  virtual std::vector<Runtime> runtimes() = 0;
  virtual std::optional<Runtime> runtime(const std::string& name) = 0;

  virtual void check(const Submission& submission) = 0;  // Refuses what create() would, and creates nothing.
  virtual void create(const Submission& submission) = 0;
  virtual std::vector<Job> jobs() = 0;

  // These throw a NameError for an unknown job.
  virtual Job job(const std::string& name) = 0;
  virtual void remove(const std::string& name) = 0;
  // Describes the results that deleting the job would destroy, and where they are. Returns "" if there are none.
  virtual std::string results_at_stake(const std::string& name) = 0;

  virtual std::unique_ptr<Log> log(const Job& job, const Step& step, bool follow) = 0;
  virtual std::vector<Event> events(const Job& job) = 0;
};

}  // namespace graft::jobs
