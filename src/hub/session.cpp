#include "hub/session.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "base/log.h"
#include "net/url.h"

namespace graft::hub {
namespace {

constexpr int kMaxRedirects = 10;
constexpr int kConnectSeconds = 8;

// Tools disagree on which certificate variable takes precedence, so the authorities in all of them are trusted.
net::Authorities authorities_in(const std::vector<fs::path>& paths) {
  net::Authorities authorities;
  for (const fs::path& path : paths) {
    if (access(path.c_str(), R_OK) != 0) {
      log::warn("{}: these certificates can't be read, and are left out", path.string());
    } else if (fs::is_directory(path)) {
      authorities.folders += (authorities.folders.empty() ? "" : ":") + path.string();
    } else {
      authorities.pem += read_file(path) + "\n";
    }
  }
  return authorities;
}

net::ClientOptions client_options(const Settings& settings) {
  const net::Authorities authorities = authorities_in(settings.certificates);
  return {.user_agent = "graft/" GRAFT_VERSION,
          .connect_seconds = kConnectSeconds,
          .server_authorities = authorities,
          .proxy_authorities = authorities,
          .http_proxy = settings.http_proxy};
}

std::optional<int64_t> number_after(std::string_view text, std::string_view prefix) {
  const size_t start = text.find(prefix);
  if (start == std::string_view::npos) return std::nullopt;
  int64_t number = 0;
  const auto parsed = std::from_chars(text.data() + start + prefix.size(), text.data() + text.size(), number);
  return parsed.ec == std::errc() && number >= 0 ? std::optional(number) : std::nullopt;
}

// The hub's own rate limiter sends no Retry-After. It gives the seconds as `t` in `RateLimit: "api";r=0;t=55`.
std::optional<double> requested_wait(const net::Response& response) {
  if (const auto seconds = response.retry_after_seconds()) return *seconds;
  if (response.status() == 429) return number_after(response.header("RateLimit"), ";t=");
  return std::nullopt;
}

// Finds the next page in a Link header, such as `<URL>; rel="prev", <URL>; rel="next"`.
std::optional<std::string> next_link(const std::string& links) {
  const size_t relation = std::min(links.find("rel=\"next\""), links.find("rel=next"));
  if (relation == std::string::npos) return std::nullopt;
  const size_t start = links.rfind('<', relation) + 1;
  return links.substr(start, links.find('>', start) - start);
}

// Passes a successful response's body to the receiver, and drops any other. Returns false if the receiver cancels, or
// if a partial response doesn't say where it starts.
bool deliver_body(net::Response& response, const Request& request) {
  const int status = response.status();
  if (status != 200 && status != 206) {
    response.discard_body();
    return true;
  }
  std::optional<int64_t> offset = status == 200 ? 0 : number_after(response.header("Content-Range"), "bytes ");
  while (const std::optional<std::string_view> bytes = response.read()) {
    if (bytes->empty()) continue;
    if (!offset || !request.receive(*offset, *bytes)) return false;
    *offset += std::ssize(*bytes);
  }
  return true;
}

Reply read_reply(net::Response& response, const Request& request) {
  using Fault = Reply::Fault;
  if (!deliver_body(response, request)) return {Fault::kConnection, "a reply of the wrong size or range"};
  switch (response.failure()) {
    case net::Failure::kNone:
      return {.cause = fmt::format("HTTP {}", response.status()),
              .error_code = response.header("X-Error-Code"),
              .error_message = response.header("X-Error-Message"),
              .retry_after = requested_wait(response)};
    case net::Failure::kTimeout:
      return {Fault::kTimeout, "timed out"};
    case net::Failure::kUntrusted:
      return {Fault::kPermanent, "its certificate isn't trusted; SSL_CERT_FILE names the authorities to trust"};
    case net::Failure::kBadUrl:
      return {Fault::kPermanent, response.failure_summary()};
    default:
      return {Fault::kConnection, response.failure_summary()};
  }
}

}  // namespace

Session::Session(const Settings& settings)
    : token_(settings.token), endpoint_origin_(net::origin_of(settings.endpoint)), client_(client_options(settings)) {
  if (endpoint_origin_.empty()) throw InputError("HF_ENDPOINT: is not a URL, such as https://huggingface.co");
}

Reply Session::get(const Request& request) {
  std::string url = request.url;
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    const std::string origin = net::origin_of(url);
    const bool is_endpoint = origin == endpoint_origin_;
    net::Response response = client_.send({.url = url,
                                           .bearer_token = is_endpoint ? token_ : "",
                                           .first_byte = request.first_byte,
                                           .idle_seconds = request.idle_seconds});
    Reply reply = read_reply(response, request);
    reply.status = response.status();
    reply.from_endpoint = is_endpoint;
    if (!is_endpoint) reply.cause += ", at " + origin;
    if (response.used_proxy()) reply.cause += ", through a proxy";
    if (reply.fault != Reply::Fault::kNone) return reply;

    if (const std::string location = response.header("Location"); reply.status / 100 == 3 && !location.empty()) {
      url = net::resolve_link(url, location);
      continue;
    }
    if (const auto link = next_link(response.header("Link"))) {
      reply.next_page = net::resolve_link(url, *link);
      // Ignoring the link would make a part of a listing look like the whole.
      if (reply.next_page.empty()) return {Reply::Fault::kPermanent, "a broken link to the next page"};
    }
    return reply;
  }
  return {Reply::Fault::kPermanent, "too many redirects"};
}

}  // namespace graft::hub
