#include "server/http/connection.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>

namespace graft::server {
namespace {

constexpr size_t kBufferBytes = 16 << 10;

std::chrono::duration<double> time_allowed_for(ssize_t bytes) {
  return std::chrono::duration<double>(static_cast<double>(bytes) / Connection::kBytesPerSecond);
}

}  // namespace

// Returns recv's result. The buffer must have room.
ssize_t Connection::fill_buffer() {
  buffer_.erase(0, std::exchange(position_, 0));
  std::array<char, kBufferBytes> bytes;
  const ssize_t count = TEMP_FAILURE_RETRY(recv(socket(), bytes.data(), kBufferBytes - buffer_.size(), 0));
  if (count > 0) buffer_.append(bytes.data(), count);
  return count;
}

bool Connection::receive() {
  const bool was_idle = unread().empty();
  const ssize_t count = fill_buffer();
  if (count <= 0) return count < 0 && errno == EAGAIN;
  if (is_closing_) {
    buffer_.clear();
  } else if (was_idle) {
    // One deadline covers all the headers, so a client can't extend it by sending them slowly.
    deadline_ = Clock::now() + kStallTime;
  }
  return true;
}

bool Connection::has_headers() const {
  // Lines that end without a carriage return aren't valid HTTP, but they are passed on for the parser to reject.
  const std::string_view text = unread();
  return text.size() >= kBufferBytes || text.find("\n\r\n") != std::string::npos ||
         text.find("\n\n") != std::string::npos;
}

void Connection::begin_request(int64_t most_bytes) {
  request_began_ = Clock::now();
  readable_bytes_ = most_bytes;
  time_left_ = kStallTime;
}

ssize_t Connection::read(char* bytes, size_t size) {
  while (unread().empty()) {
    if (interrupted_ || readable_bytes_ <= 0) return -1;
    const ssize_t count = fill_buffer();
    if (count == 0) return 0;
    if (count < 0 && (errno != EAGAIN || !wait_for(POLLIN))) return -1;
    if (count < 0) continue;
    readable_bytes_ -= count;
    time_left_ += time_allowed_for(count);
  }
  const size_t count = unread().copy(bytes, size);
  position_ += count;
  return static_cast<ssize_t>(count);
}

bool Connection::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(send(socket(), bytes.data(), bytes.size(), MSG_NOSIGNAL));
    if (count < 0 && (errno != EAGAIN || !wait_for(POLLOUT))) return false;
    if (count < 0) continue;
    bytes.remove_prefix(count);
    time_left_ += time_allowed_for(count);
  }
  return true;
}

bool Connection::wait_for(short event) {
  using std::chrono::milliseconds;
  const auto timeout = std::min<milliseconds>(std::chrono::duration_cast<milliseconds>(time_left_), kStallTime);
  const auto start = Clock::now();
  // This sets `awaited_` and then reads `interrupted_`, and `interrupt` does the reverse, so at least one of the two
  // sees the other's write.
  awaited_ = event;
  pollfd entry{.fd = socket(), .events = event};
  const int ready = interrupted_ || timeout.count() <= 0 ? 0 : poll(&entry, 1, static_cast<int>(timeout.count()));
  const bool may_go_on = ready > 0 || (ready < 0 && errno == EINTR);
  awaited_ = 0;
  time_left_ -= Clock::now() - start;
  return may_go_on && !interrupted_;
}

void Connection::interrupt() {
  interrupted_ = true;
  // An upload is interrupted by shutting down only the reading side, so that the client can still be told why.
  if (const short event = awaited_; event != 0) shutdown(socket(), event == POLLIN ? SHUT_RD : SHUT_RDWR);
}

void Connection::end_request(bool keep_alive) {
  is_closing_ = !keep_alive || interrupted_;
  if (is_closing_) shutdown(socket(), SHUT_WR);
  // What remains is the start of the client's next request. Copying it frees the buffer of an idle connection.
  std::string(is_closing_ ? "" : unread()).swap(buffer_);
  position_ = 0;
  deadline_ = Clock::now() + (is_closing_ || !buffer_.empty() ? kStallTime : kIdleTime);
}

}  // namespace graft::server
