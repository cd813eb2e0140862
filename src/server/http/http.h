// HTTP without the API: the one place that knows cpp-httplib.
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
  std::shared_ptr<const std::string> body;  // Until it is reset, it counts towards the bytes that all bodies may hold.
  std::function<bool()> client_left;
};

struct HttpResponse {
  using Send = std::function<bool(std::string_view bytes)>;  // False once the client has left.

  int status = 200;
  std::string type = "application/json";
  std::string body;
  std::function<void(const Send&)> stream;  // In place of a body. It must not throw.
  std::optional<size_t> stream_size;        // If it isn't known, the stream is sent in chunks.
  std::map<std::string, std::string> headers;
};

// None of these may throw. They run on threads that have small stacks.
struct HttpHandlers {
  // Sees each request before its body is read. It answers all but a POST to one of `post_paths`.
  std::function<std::optional<HttpResponse>(const HttpRequest&)> on_headers;
  std::function<HttpResponse(HttpRequest&)> on_body;
  std::vector<std::string> post_paths;
  // For a request that isn't read: it is malformed (400), too slow (408) or too large (413), or too many large bodies
  // are held already (429).
  std::function<HttpResponse(int status)> on_unreadable;
};

class HttpServer {
 public:
  // Takes the port, or any that is free for 0.
  HttpServer(const std::string& host, int port, int64_t max_body_bytes);
  ~HttpServer();

  int port() const;
  // `clients` is how many requests may stay in their handlers for long. There are threads for some more.
  void start(HttpHandlers handlers, int64_t clients);
  // Waits for the handlers that are running, but for no client.
  void stop();

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace graft::server
