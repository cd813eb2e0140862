// Settings from environment variables: huggingface_hub's variables for the hub, and AWS's for S3.
#pragma once

#include <string>
#include <vector>

#include "base/files.h"

namespace graft::hub {

struct Settings {
  std::string endpoint;  // It has no final slash.
  std::string token;
  fs::path cache;
  bool offline = false;
  double api_timeout_seconds = 0;       // How long an API request may go without a byte.
  double download_timeout_seconds = 0;  // How long a download may go without a byte.
  std::string http_proxy;               // HTTP_PROXY, which is the only proxy variable that libcurl ignores.
  std::vector<fs::path> certificates;   // CA bundles and hashed folders. With no bundle, the system's is used.

  static Settings from_environment();
};

// The AWS library finds the credentials itself.
struct S3Settings {
  std::string endpoint;      // A URL with its scheme, or empty for AWS.
  std::string sts_endpoint;  // The same for the service that assumes roles.
  std::string region;
  std::string certificates;  // The path of a CA bundle, by default the system's.
  fs::path cache;

  static S3Settings from_environment();
};

// Returns $GRAFT_CACHE, or `graft` in the user's cache.
fs::path graft_cache();

// Expands the tilde in "~/models", since paths in config files and variables don't pass through a shell.
fs::path expand_home(const std::string& path);

}  // namespace graft::hub
