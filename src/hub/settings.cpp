#include "hub/settings.h"

#include <pwd.h>
#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <initializer_list>
#include <ranges>

#include "base/error.h"
#include "net/certificates.h"

namespace graft::hub {
namespace {

constexpr double kDefaultTimeoutSeconds = 10;

// Returns the value of the first variable that is set and not empty.
std::string variable(std::initializer_list<const char*> names, std::string fallback = {}) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

bool is_true(const std::string& value) {
  return std::ranges::any_of(std::initializer_list{"1", "on", "yes", "true"},
                             [&](const char* word) { return strcasecmp(value.c_str(), word) == 0; });
}

double timeout_seconds(const char* name) {
  const std::string text = variable({name});
  if (text.empty()) return kDefaultTimeoutSeconds;
  char* end = nullptr;
  const double seconds = std::strtod(text.c_str(), &end);
  if (*end != '\0' || !(seconds > 0)) throw InputError("{}={}: must be a positive number of seconds", name, text);
  return seconds;
}

std::string find_token(const fs::path& home) {
  if (is_true(variable({"HF_HUB_DISABLE_IMPLICIT_TOKEN"}))) return {};
  std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  const fs::path file = expand_home(variable({"HF_TOKEN_PATH"}, home / "token"));
  // In a cache that several users share, the file may be someone else's.
  if (token.empty() && access(file.c_str(), R_OK) == 0) token = without_bom(read_file(file));
  std::erase_if(token, [](unsigned char c) { return c <= ' '; });
  return token;
}

std::vector<fs::path> find_certificates() {
  std::vector<fs::path> paths;
  for (const char* name : {"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_DIR"}) {
    const std::string value = variable({name});
    for (const auto part : std::views::split(value, ':')) {
      const fs::path path(part.begin(), part.end());
      if (!path.empty() && std::ranges::find(paths, path) == paths.end()) paths.push_back(path);
    }
  }
  return paths;
}

std::string endpoint_of(const std::string& service) {
  std::string endpoint = variable({("AWS_ENDPOINT_URL_" + service).c_str(), "AWS_ENDPOINT_URL"});
  while (endpoint.ends_with('/')) endpoint.pop_back();
  if (!endpoint.empty() && endpoint.find("://") == std::string::npos) endpoint = "https://" + endpoint;
  const bool is_web = endpoint.starts_with("https://") || endpoint.starts_with("http://");
  if (!endpoint.empty() && (!is_web || endpoint.find_first_of("@?") != std::string::npos)) {
    throw InputError("the {} endpoint must be written https://HOST[:PORT] or http://HOST[:PORT], with no keys in it",
                     service);
  }
  return endpoint;
}

}  // namespace

fs::path expand_home(const std::string& path) {
  if (path != "~" && !path.starts_with("~/")) return path;
  std::string home = variable({"HOME"});
  if (const passwd* user = home.empty() ? getpwuid(getuid()) : nullptr) home = user->pw_dir;
  return home + path.substr(1);
}

Settings Settings::from_environment() {
  const fs::path home = expand_home(variable({"HF_HOME"}, variable({"XDG_CACHE_HOME"}, "~/.cache") + "/huggingface"));
  std::string endpoint = variable({"HF_ENDPOINT"}, "https://huggingface.co");
  while (endpoint.ends_with('/')) endpoint.pop_back();
  if (!endpoint.starts_with("https://") && !endpoint.starts_with("http://")) {
    throw InputError("HF_ENDPOINT: must start with https:// or http://");
  }
  return {
      .endpoint = endpoint,
      .token = find_token(home),
      .cache = fs::absolute(expand_home(variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub"))),
      .offline = is_true(variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})),
      .api_timeout_seconds = timeout_seconds("HF_HUB_ETAG_TIMEOUT"),
      .download_timeout_seconds = timeout_seconds("HF_HUB_DOWNLOAD_TIMEOUT"),
      .http_proxy = variable({"http_proxy"}).empty() ? variable({"HTTP_PROXY"}) : "",
      .certificates = find_certificates(),
  };
}

fs::path graft_cache() {
  return fs::absolute(expand_home(variable({"GRAFT_CACHE"}, variable({"XDG_CACHE_HOME"}, "~/.cache") + "/graft")));
}

S3Settings S3Settings::from_environment() {
  return {.endpoint = endpoint_of("S3"),
          .sts_endpoint = endpoint_of("STS"),
          .region = variable({"AWS_REGION", "AWS_DEFAULT_REGION"}),
          .certificates = variable({"AWS_CA_BUNDLE", "SSL_CERT_FILE"}, net::system_certificates()),
          .cache = graft_cache() / "s3"};
}

}  // namespace graft::hub
