// Accepts connections, and gives each request a thread once its headers have arrived.
#pragma once

#include <functional>
#include <memory>

#include "server/http/connection.h"

namespace graft::server {

// One thread watches all the connections that have no request, so an idle client costs only a descriptor. When
// descriptors run out, the connection that is nearest to its deadline is closed. When threads run out, the oldest
// requests that are blocked on their clients are interrupted.
class Dispatcher {
 public:
  // Answers one request, and returns whether to keep the connection for another. Its thread has a small stack.
  using Answer = std::function<bool(Connection&)>;

  struct Limits {
    size_t threads = 0;         // The most requests that are answered at once.
    int64_t request_bytes = 0;  // The most bytes that are read for one request.
  };

  // `listening_socket` must outlive the dispatcher.
  Dispatcher(int listening_socket, Limits limits, Answer answer);
  // Interrupts every connection, and waits for the calls to `answer` that are under way.
  ~Dispatcher();

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace graft::server
