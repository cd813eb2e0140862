// One client's socket, and the time limits on sending a request and receiving its reply.
#pragma once

#include <atomic>
#include <chrono>
#include <string>
#include <string_view>

#include "base/process.h"

namespace graft::server {

// Between requests a connection belongs to the dispatcher's thread, and during a request to that request's thread. Only
// `is_waiting`, `interrupt` and `is_interrupted` may be called from another thread.
class Connection {
 public:
  using Clock = std::chrono::steady_clock;

  // This is longer than clients keep an unused connection (httpx 5 s, aiohttp 15 s), so that they close it first.
  static constexpr std::chrono::seconds kIdleTime{20};
  // The longest that a client may stall at once. In total, a request may keep the server waiting for this long, plus
  // one second for each kBytesPerSecond that it has sent or received.
  static constexpr std::chrono::seconds kStallTime{10};
  static constexpr int64_t kBytesPerSecond = 64 << 10;

  // `socket` must be non-blocking.
  explicit Connection(Descriptor socket) : socket_(std::move(socket)) {}

  int socket() const { return socket_.number(); }

  // These methods are for use between requests. None of them blocks.

  // Buffers the bytes that have arrived. Returns false if the client has disconnected.
  bool receive();
  // Whether a request's headers have all arrived, or have filled the buffer.
  bool has_headers() const;
  bool is_get() const { return unread().starts_with("GET "); }
  // When to close the connection if it still has no request.
  Clock::time_point deadline() const { return deadline_; }

  // These methods are for use during a request.

  // Starts the request's clock. Reading will fail after `most_bytes`.
  void begin_request(int64_t most_bytes);
  Clock::time_point request_began() const { return request_began_; }
  // Returns the number of bytes read, 0 if the client has closed its side, or -1 if it has run out of time.
  ssize_t read(char* bytes, size_t size);
  // Returns false if the client has disconnected or has run out of time.
  bool write(std::string_view bytes);
  // The bytes that have been received and not yet read.
  std::string_view unread() const { return std::string_view(buffer_).substr(position_); }
  // Without `keep_alive`, the connection then discards its input until the client closes it. Closing a socket that has
  // unread input would reset it, and a client that is still uploading would never see why it was refused.
  void end_request(bool keep_alive);

  bool is_waiting() const { return awaited_ != 0; }
  // Ends the current wait for the client, and makes all later waits fail. A write that needn't wait still succeeds.
  void interrupt();
  bool is_interrupted() const { return interrupted_; }

 private:
  ssize_t fill_buffer();
  bool wait_for(short event);

  Descriptor socket_;
  std::string buffer_;
  size_t position_ = 0;  // The first unread byte in `buffer_`.
  bool is_closing_ = false;
  Clock::time_point deadline_ = Clock::now() + kIdleTime;

  Clock::time_point request_began_;
  int64_t readable_bytes_ = 0;
  std::chrono::duration<double> time_left_{};  // How much longer this request may wait for its client.
  std::atomic<short> awaited_ = 0;             // POLLIN or POLLOUT, during a wait.
  std::atomic<bool> interrupted_ = false;
};

}  // namespace graft::server
