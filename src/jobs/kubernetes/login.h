// Provides the credentials for each request, from the kubeconfig, a token file or an exec plugin.
#pragma once

#include <ctime>
#include <mutex>

#include "jobs/kubernetes/config.h"

namespace graft::jobs {

class Login {
 public:
  // Runs the cluster's exec plugin if its last answer has expired.
  Credentials credentials(const Cluster& cluster);
  void forget();  // Drops the plugin's cached answer, after the server has refused it.

 private:
  std::mutex mutex_;
  std::optional<Credentials> issued_;
  std::optional<std::time_t> expiry_;
};

}  // namespace graft::jobs
