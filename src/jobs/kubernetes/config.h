// Finds a cluster and its credentials, in a kubeconfig or in a pod's service account.
#pragma once

#include "base/process.h"
#include "jobs/document.h"

namespace graft::jobs {

struct ClusterChoice {
  std::string config_file;  // The default is the files in $KUBECONFIG, or else ~/.kube/config.
  std::string context;
  std::string name_space;
  fs::path service_account = "/var/run/secrets/kubernetes.io/serviceaccount";
};

struct Credentials {
  std::string token;
  std::string certificate;  // The client certificate, in PEM like its key.
  std::string key;
};

struct Cluster {
  std::string server;
  std::string authority;    // The CA certificates in PEM, or empty to trust the system's.
  std::string server_name;  // The name in the server's certificate, if it differs from the host.
  std::string proxy;
  std::string name_space;

  Credentials credentials;
  fs::path token_file;  // It is read for each request, since it rotates.
  Json plugin;          // The kubeconfig's `exec`, or null.
  Json plugin_cluster;  // The cluster's details for a plugin that sets provideClusterInfo.
};

// Returns nothing if no cluster is configured. A kubeconfig takes precedence over a pod's service account.
std::optional<Cluster> find_cluster(const ClusterChoice& choice, const Variables& variables);

}  // namespace graft::jobs
