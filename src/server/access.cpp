#include "server/access.h"

#include <arpa/inet.h>
#include <strings.h>

#include "base/spelling.h"
#include "server/api/api_error.h"

namespace graft::server {
namespace {

// Compares in a time that depends only on the length of `given`, so that timing reveals nothing of the key.
bool is_key(std::string_view given, std::string_view key) {
  if (key.empty()) return false;
  volatile size_t difference = given.size() ^ key.size();
  for (size_t at = 0; at < given.size(); ++at) {
    difference = difference | static_cast<uint8_t>(given[at] ^ key[at % key.size()]);
  }
  return difference == 0;
}

void check_key(const std::string& authorization, const std::vector<std::string>& keys) {
  constexpr std::string_view kScheme = "Bearer ";
  bool known = false;
  if (strncasecmp(authorization.c_str(), kScheme.data(), kScheme.size()) == 0) {
    for (const std::string& key : keys) known |= is_key(std::string_view(authorization).substr(kScheme.size()), key);
  }
  if (known) return;
  throw ApiError({.status = 401, .code = "invalid_api_key"},
                 "the API key is missing or wrong; send the header \"Authorization: Bearer KEY\"");
}

bool is_loopback(const std::string& host) { return host == "localhost" || host == "::1" || host.starts_with("127."); }

// Whether a Host header is one that no other site could point at this machine: an IP address, localhost or the bound
// name.
bool is_own_host(const std::string& header, const std::string& bound_host) {
  // Browsers always send a host, and one in brackets is an IPv6 address.
  if (header.empty() || header.starts_with('[')) return true;
  const std::string name = header.substr(0, header.find(':'));
  in_addr address{};
  return inet_pton(AF_INET, name.c_str(), &address) == 1 || strcasecmp(name.c_str(), "localhost") == 0 ||
         strcasecmp(name.c_str(), bound_host.c_str()) == 0;
}

}  // namespace

void check_access(const HttpRequest& request, const std::vector<std::string>& keys, const std::string& bound_host) {
  // Another site's page can't send a key, since no CORS preflight is ever granted.
  if (!keys.empty()) return check_key(request.authorization, keys);

  const bool from_page = !request.origin.empty();
  if (from_page && request.origin != "http://" + request.host && request.origin != "https://" + request.host) {
    throw ApiError({.status = 403}, "a page of another site may not use this server");
  }
  // DNS rebinding makes another site's page look like one of ours, but under that site's name.
  if ((from_page || is_loopback(bound_host)) && !is_own_host(request.host, bound_host)) {
    throw ApiError({.status = 403}, "this server doesn't answer to the name {:?}; use its address, or start it with {}",
                   request.host, spell("api-key"));
  }
}

}  // namespace graft::server
