// How `graft serve` ends.
#pragma once

#include <thread>

#include "cli/interrupt.h"
#include "server/server.h"

namespace graft::cli {

// It lives while the engine runs. After SIGTERM or SIGINT it stops the server and then the engine. If either is still
// busy soon after `drain_time`, or a second signal comes, it ends the process. Destroying it stops the server too.
class ShutdownOnSignal {
 public:
  ShutdownOnSignal(server::Server& server, infer::Engine& engine, std::chrono::milliseconds drain_time);

 private:
  InterruptGuard interrupt_;
  std::jthread watcher_;
};

}  // namespace graft::cli
