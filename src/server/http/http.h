// A plain HTTP server that knows nothing of the API. Only http.cpp uses cpp-httplib.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace graft::server {

struct HttpRequest {
  std::string method, path;
  std::string host, origin, authorization;  // Headers.
  // Until this is reset, the body counts towards the limit on the memory of all requests' bodies.
  std::shared_ptr<const std::string> body;
  std::function<bool()> client_left;
};

struct HttpResponse {
  using Send = std::function<bool(std::string_view bytes)>;  // Returns false once the client has disconnected.

  int status = 200;
  std::string type = "application/json";
  std::string body;
  std::function<void(const Send&)> stream;  // If set, it replaces `body`. It must not throw.
  std::optional<size_t> stream_size;        // If unknown, chunked encoding is used.
  std::map<std::string, std::string> headers;
};

// None of these may throw. They run on threads that have small stacks.
struct HttpHandlers {
  // Called for each request before its body is read. It must respond to everything but a POST to one of `post_paths`.
  std::function<std::optional<HttpResponse>(const HttpRequest&)> on_headers;
  std::function<HttpResponse(HttpRequest&)> on_body;
  std::vector<std::string> post_paths;
  // Called for a request that can't be read: it is malformed (400), too slow (408) or too large (413), or too many
  // large bodies are in memory already (429).
  std::function<HttpResponse(int status)> on_unreadable;
};

class HttpServer {
 public:
  // Binds the port. Port 0 picks a free one.
  HttpServer(const std::string& host, int port, int64_t max_body_bytes);
  ~HttpServer();

  int port() const;
  // `clients` is how many requests may stay in their handlers for a long time. There are spare threads beyond that.
  void start(HttpHandlers handlers, int64_t clients);
  // Waits for the running handlers to return, but never for a client.
  void stop();

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace graft::server
