#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/process.h"

namespace graft::parallel {

inline constexpr const char* kLoopback = "127.0.0.1";

// By its spelling alone: a machine's name may resolve to loopback there, and to its real address elsewhere.
bool is_loopback(const std::string& host);

// A TCP socket that carries short lines. Only connect() waits.
class Socket {
 public:
  struct Address {
    std::string host;  // In digits.
    int port = 0;
  };

  Socket() = default;
  // On `host` if that is loopback, and otherwise on every address. Port 0 is any that is free.
  static Socket listen(const std::string& host, int port);
  // Closed if the host is unknown, refuses, or doesn't answer in a few seconds.
  static Socket connect(const std::string& host, int port);
  Socket accept() const;  // Closed if nobody is calling.

  explicit operator bool() const { return static_cast<bool>(descriptor_); }
  int descriptor() const { return descriptor_.number(); }
  Address here() const;
  Address there() const;

  void send(std::string_view line) const;  // A failure shows when reading.
  // The whole lines that have come. The socket closes once the other end has, or if it sends something else.
  std::vector<std::string> receive();

 private:
  explicit Socket(Descriptor descriptor);

  Descriptor descriptor_;
  std::string unfinished_;
};

}  // namespace graft::parallel
