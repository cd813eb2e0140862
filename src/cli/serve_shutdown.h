// How `graft serve` ends.
#pragma once

#include <thread>

#include "cli/interrupt.h"
#include "server/server.h"

namespace graft::cli {

// The part of --shutdown-timeout in which open requests go on. The rest is for telling them, and for the exit.
std::chrono::milliseconds drain_time(std::chrono::seconds timeout);

// It lives while the engine runs. After SIGTERM or SIGINT it stops the server and then the engine. If either is still
// busy at the timeout, or a second signal comes, it ends the process. Destroying it stops the server too.
class ShutdownOnSignal {
 public:
  ShutdownOnSignal(server::Server& server, infer::Engine& engine, std::chrono::seconds timeout);

 private:
  InterruptGuard interrupt_;
  std::jthread watcher_;
};

}  // namespace graft::cli
