// The HTTP client, over libcurl. It sends a request once and never follows a redirect, because whether to retry, and
// which hosts may see a token, depends on the service.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace graft::net {

// The certificate authorities to trust. With neither `pem` nor `file`, the system's bundle is used.
struct Authorities {
  std::string pem;      // The certificates themselves. This takes precedence over `file`.
  std::string file;     // The path of a bundle.
  std::string folders;  // OpenSSL's hashed folders, separated by colons. They are trusted in addition to the bundle.
};

struct ClientOptions {
  std::string user_agent = "graft";
  int connect_seconds = 15;

  Authorities server_authorities;
  Authorities proxy_authorities;
  std::string client_certificate;  // In PEM, like the key.
  std::string client_key;
  std::string tls_server_name;  // The name in the server's certificate, if it differs from the URL's host.

  // These override the proxy variables of the environment, which libcurl otherwise follows.
  std::string proxy;       // The proxy for all URLs.
  std::string http_proxy;  // The proxy for http:// URLs, if `proxy` is empty.
  bool bypass_proxies = false;
};

struct Request {
  std::string method = "GET";
  std::string url;
  std::vector<std::string> headers;  // Each is written "Name: value".
  std::string bearer_token;
  std::string body;
  int64_t first_byte = 0;  // Above 0, only the bytes from this offset on are requested.

  // The request times out after this long without a byte of a 200 or 206 response's body. Other bodies don't reset the
  // clock, so an endless error page also times out.
  std::optional<double> idle_seconds;
  std::optional<int> total_seconds;
  std::function<bool()> is_abandoned;  // It is asked while the request waits, and makes it time out. It may be empty.
};

// Why no complete response arrived. An error status, such as 404, is not a failure.
enum class Failure {
  kNone,
  kBadUrl,        // The URL is malformed, or is neither http:// nor https://.
  kNoConnection,  // The connection was refused or had no route, so the request was never sent.
  kUntrusted,     // The server's certificate can't be verified.
  kTimeout,
  kInterrupted,  // The connection broke, so the server may or may not have acted on the request.
  kOther,
};

// A response, which is read as it arrives. Destroying it cancels the request. It may outlive its client.
class Response {
 public:
  Response(Response&& other) noexcept;
  Response& operator=(Response&& other) noexcept;
  ~Response();

  // Returns the next bytes of the body, which are valid until the next call, or nothing once the response has ended or
  // failed. It waits at most 0.2 s, so that the caller can give up, and the bytes may therefore be empty.
  std::optional<std::string_view> read();
  // Waits for the end or a failure, and returns the bytes that read() has not returned. It may be called again.
  const std::string& read_all();
  // Waits likewise, and drops the bytes. The connection can then be reused.
  void discard_body();

  int status() const;                          // Returns 0 if the server has not answered.
  std::string header(const char* name) const;  // The values of a repeated header are joined by commas.
  // The wait that a Retry-After header asks for, whether it is written as seconds or as a date.
  std::optional<int64_t> retry_after_seconds() const;
  bool used_proxy() const;  // This is always false before libcurl 8.7, which can't tell.

  Failure failure() const;
  // This is a fixed phrase. It quotes neither the server nor the URL, since both can hold secrets.
  std::string failure_summary() const;
  // This is libcurl's full message, which may quote both.
  std::string failure_details() const;

 private:
  friend class HttpClient;
  class Transfer;

  explicit Response(std::unique_ptr<Transfer> transfer);

  std::unique_ptr<Transfer> transfer_;
};

// A client keeps its connections open for later requests. It and its responses must be used by one thread at a time.
class HttpClient {
 public:
  explicit HttpClient(ClientOptions options);

  // Returns once the response has begun or the request has failed.
  Response send(const Request& request);

 private:
  ClientOptions options_;
  std::shared_ptr<void> connections_;  // libcurl's multi handle, which owns the connection pool.
};

}  // namespace graft::net
