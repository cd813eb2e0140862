// The plain TCP connections over which ranks exchange heartbeats (watch.h).
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/process.h"

namespace graft::parallel {

inline constexpr const char* kLoopback = "127.0.0.1";

// Judges by the spelling alone, since a host name may resolve to loopback on that machine and to its real address on
// others.
bool is_loopback(const std::string& host);

// A non-blocking TCP socket that carries short lines of text. Only connect() waits.
class Socket {
 public:
  struct Address {
    std::string host;  // A numeric address, not a name.
    int port = 0;
  };

  Socket() = default;
  // Listens on `host` if that is a loopback address, and otherwise on every address. Port 0 picks a free port.
  static Socket listen(const std::string& host, int port);
  // Returns a closed socket if the host is unknown, refuses, or doesn't answer within a few seconds.
  static Socket connect(const std::string& host, int port);
  Socket accept() const;  // Returns a closed socket if no connection is pending.

  explicit operator bool() const { return static_cast<bool>(descriptor_); }
  int descriptor() const { return descriptor_.number(); }
  Address local_address() const;
  Address peer_address() const;

  void send(std::string_view line) const;  // Errors are ignored here; receive() notices a broken connection.
  // Returns the complete lines that have arrived. Closes the socket if the other end has closed, or sends an overlong
  // line.
  std::vector<std::string> receive();

 private:
  explicit Socket(Descriptor descriptor);

  Descriptor descriptor_;
  std::string unfinished_;
};

}  // namespace graft::parallel
