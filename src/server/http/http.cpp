#include "server/http/http.h"

// With the default backlog of 5, clients that connect at the same time would wait a second and retry.
#define CPPHTTPLIB_LISTEN_BACKLOG 4096
#include <httplib.h>

#include "base/error.h"
#include "base/spelling.h"
#include "server/http/dispatcher.h"

namespace graft::server {
namespace {

constexpr int64_t kSpareThreads = 256;  // For uploads and refusals while the queue is full.
// Together, the bodies in memory may take this many times the largest allowed size.
constexpr int64_t kLargestBodiesHeld = 32;
// A body up to this size is never refused because of the others.
constexpr size_t kAlwaysHeldBytes = 64 << 10;

// One request and its response, as httplib reads and writes them.
class RequestStream final : public httplib::Stream {
 public:
  explicit RequestStream(Connection& connection) : connection_(connection) {}

  // httplib calls this once it has parsed the headers.
  void prepare(httplib::Request& request) {
    is_parsed_ = true;
    request.ranges.clear();  // No route supports range requests.
    // "100 Continue" is put off until the body is read, so a request that is refused by its headers uploads nothing.
    owes_continue_ = request.get_header_value("Expect") == "100-continue";
    request.headers.erase("Expect");
  }
  // Whether the next bytes on the connection are the start of another request.
  bool ended_cleanly() const { return is_parsed_ && !has_unread_body_; }

  ssize_t read(char* bytes, size_t size) override {
    // After responding, httplib drains any unread body. Fail that read, or a refused client would hold this thread.
    has_unread_body_ = has_responded_;
    if (has_responded_) return -1;
    if (std::exchange(owes_continue_, false) && !connection_.write("HTTP/1.1 100 Continue\r\n\r\n")) return -1;
    return connection_.read(bytes, size);
  }
  ssize_t write(const char* bytes, size_t size) override {
    has_responded_ = true;
    return connection_.write({bytes, size}) ? static_cast<ssize_t>(size) : -1;
  }

  bool is_readable() const override { return !connection_.unread().empty(); }
  bool wait_readable() const override { return true; }  // Reads and writes do their own waiting.
  bool wait_writable() const override { return true; }
  socket_t socket() const override { return connection_.socket(); }
  void get_remote_ip_and_port(std::string&, int&) const override {}
  void get_local_ip_and_port(std::string&, int&) const override {}
  time_t duration() const override { return 0; }

 private:
  Connection& connection_;
  bool is_parsed_ = false;
  bool owes_continue_ = false;
  bool has_responded_ = false;
  bool has_unread_body_ = false;
};

// A request's body, which is counted in `all_bytes` for as long as it lives.
struct CountedBody {
  explicit CountedBody(std::atomic<int64_t>& total) : all_bytes(total) {}
  CountedBody(const CountedBody&) = delete;
  CountedBody& operator=(const CountedBody&) = delete;
  ~CountedBody() { all_bytes -= std::ssize(text); }

  void append(const char* bytes, size_t size) {
    text.append(bytes, size);
    all_bytes += static_cast<int64_t>(size);
  }

  std::atomic<int64_t>& all_bytes;
  std::string text;
};

HttpRequest without_body(const httplib::Request& request) {
  return {.method = request.method,
          .path = request.path,
          .host = request.get_header_value("Host"),
          .origin = request.get_header_value("Origin"),
          .authorization = request.get_header_value("Authorization"),
          .client_left = request.is_connection_closed};
}

void fill(httplib::Response& out, HttpResponse response) {
  out.status = response.status;
  for (const auto& [name, value] : response.headers) out.set_header(name, value);
  if (!response.stream) {
    out.set_content(std::move(response.body), response.type);
    return;
  }
  const auto provide = [stream = std::move(response.stream)](httplib::DataSink& sink) {
    stream([&](std::string_view bytes) { return bytes.empty() || sink.write(bytes.data(), bytes.size()); });
  };
  if (response.stream_size) {
    // httplib calls the provider again, with a nonzero offset, only if the stream ended early. That is a failure.
    out.set_content_provider(*response.stream_size, response.type,
                             [provide](size_t offset, size_t, httplib::DataSink& sink) {
                               if (offset == 0) provide(sink);
                               return offset == 0;
                             });
    return;
  }
  out.set_chunked_content_provider(response.type, [provide](size_t, httplib::DataSink& sink) {
    provide(sink);
    sink.done();
    return true;
  });
}

}  // namespace

// httplib binds the port, parses requests and writes responses. Its own loop isn't used: that gives a thread to every
// connection, idle or not, and has no deadline for a whole request.
class HttpServer::Listener : public httplib::Server {
 public:
  Listener(const std::string& host, int port, int64_t max_body_bytes) : max_body_bytes_(max_body_bytes) {
    // This replaces the default, SO_REUSEPORT, with which a second server would silently take half of the requests.
    set_socket_options([](socket_t socket) { httplib::set_socket_opt(socket, SOL_SOCKET, SO_REUSEADDR, 1); });
    set_payload_max_length(max_body_bytes);
    // These two only fill in the Keep-Alive header.
    set_keep_alive_timeout(Connection::kIdleTime.count());
    set_keep_alive_max_count(10'000);
    set_default_headers({{"X-Content-Type-Options", "nosniff"}, {"Cache-Control", "no-store"}});
    errno = 0;
    port_ = port == 0 ? bind_to_any_port(host) : bind_to_port(host, port) ? port : -1;
    if (port_ >= 0) return;
    const bool says_why = errno == EADDRINUSE || errno == EACCES;
    throw InputError("can't listen on {}:{}: {}; choose another {} or {}", host, port,
                     says_why ? std::generic_category().message(errno) : "it isn't an address of this machine",
                     spell("port"), spell("host"));
  }

  ~Listener() override {
    end();
    close(svr_sock_);
  }

  int port() const { return port_; }

  void begin(HttpHandlers handlers, int64_t clients) {
    handlers_ = std::move(handlers);
    set_pre_routing_handler([this](const httplib::Request& request, httplib::Response& out) {
      std::optional<HttpResponse> response = handlers_.on_headers(without_body(request));
      if (response) fill(out, std::move(*response));
      return response ? HandlerResponse::Handled : HandlerResponse::Unhandled;
    });
    for (const std::string& path : handlers_.post_paths) {
      Post(path, [this](const httplib::Request& request, httplib::Response& out, const httplib::ContentReader& read) {
        answer_post(request, out, read);
      });
    }
    set_error_handler([this](const httplib::Request&, httplib::Response& out) {
      if (out.body.empty()) fill(out, handlers_.on_unreadable(out.status));
      return HandlerResponse::Handled;
    });
    constexpr int64_t kHeaderBytes = 1 << 20;
    const Dispatcher::Limits limits{.threads = static_cast<size_t>(clients + kSpareThreads),
                                    // Twice the body's limit allows for the framing of chunked encoding.
                                    .request_bytes = kHeaderBytes + 2 * std::min(max_body_bytes_, INT64_MAX / 4)};
    dispatcher_.emplace(svr_sock_, limits, [this](Connection& connection) { return answer(connection); });
  }

  void end() { dispatcher_.reset(); }

 private:
  bool answer(Connection& connection) {
    RequestStream stream(connection);
    bool must_close = false;
    const bool responded = process_request(stream, "", 0, "", 0, /*close_connection=*/false, must_close,
                                           [&](httplib::Request& request) { stream.prepare(request); });
    return responded && !must_close && stream.ended_cleanly();
  }

  // Reads the raw body whatever its Content-Type, since httplib would parse that of a plain `curl -d` as a form. Where
  // this sets only a status, the error handler writes the response.
  void answer_post(const httplib::Request& request, httplib::Response& out, const httplib::ContentReader& read) {
    const uint64_t announced_bytes = request.get_header_value_u64("Content-Length");
    auto body = std::make_shared<CountedBody>(held_bytes_);
    bool has_room = true;
    const auto append = [&](const char* bytes, size_t size) {
      body->append(bytes, size);
      has_room = body->text.size() <= kAlwaysHeldBytes || held_bytes_ / kLargestBodiesHeld <= max_body_bytes_;
      return has_room;
    };
    if (request.is_multipart_form_data()) {
      out.status = httplib::UnsupportedMediaType_415;
    } else if (std::cmp_greater(announced_bytes, max_body_bytes_)) {
      out.status = httplib::PayloadTooLarge_413;
    } else if (read(append)) {
      HttpRequest whole = without_body(request);
      whole.body = {body, &body->text};
      body.reset();
      fill(out, handlers_.on_body(whole));
    } else if (!has_room) {
      out.status = httplib::TooManyRequests_429;
    } else if (out.status <= httplib::BadRequest_400) {
      out.status = body->text.size() < announced_bytes ? httplib::RequestTimeout_408 : httplib::BadRequest_400;
    }
  }

  int port_ = 0;
  int64_t max_body_bytes_;
  HttpHandlers handlers_;
  std::atomic<int64_t> held_bytes_ = 0;
  std::optional<Dispatcher> dispatcher_;
};

HttpServer::HttpServer(const std::string& host, int port, int64_t max_body_bytes)
    : listener_(std::make_unique<Listener>(host, port, max_body_bytes)) {}

HttpServer::~HttpServer() = default;

int HttpServer::port() const { return listener_->port(); }

void HttpServer::start(HttpHandlers handlers, int64_t clients) { listener_->begin(std::move(handlers), clients); }

void HttpServer::stop() { listener_->end(); }

}  // namespace graft::server
