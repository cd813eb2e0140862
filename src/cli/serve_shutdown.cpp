#include "cli/serve_shutdown.h"

#include <unistd.h>

#include <future>

#include "base/log.h"

namespace graft::cli {
namespace {

constexpr std::chrono::milliseconds kSignalPollInterval{50};
constexpr std::chrono::milliseconds kTimeToFailRequests{600};

// This installs a handler, because a container's first process ignores signals that have the default action.
void exit_on_next_signal() {
  for (const int number : {SIGTERM, SIGINT}) std::signal(number, [](int received) { _exit(128 + received); });
}

}  // namespace

ShutdownOnSignal::ShutdownOnSignal(server::Server& server, infer::Engine& engine, std::chrono::milliseconds drain_time)
    : watcher_([this, &server, &engine, drain_time](const std::stop_token& engine_ended) {
        using Clock = std::chrono::steady_clock;
        while (interrupt_.signal() == 0 && !engine_ended.stop_requested())
          std::this_thread::sleep_for(kSignalPollInterval);
        if (interrupt_.signal() == 0) return server.stop();  // The engine failed, and so have its requests.

        const auto deadline = Clock::now() + drain_time + kTimeToFailRequests;
        // `timeout`, and a launcher whose whole group is signalled, deliver one request to stop twice.
        std::this_thread::sleep_for(kSignalPollInterval);
        exit_on_next_signal();
        log::info("stopping, once the open requests are answered; a second signal stops at once");
        const std::future<void> stopped = std::async(std::launch::async, [&] {
          server.stop();
          engine.stop();
        });
        while (!engine_ended.stop_requested() ||
               stopped.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
          if (Clock::now() >= deadline) {  // A server writes no files, so nothing is lost.
            log::info("stopping in the middle of a step or a request, since --shutdown-timeout has passed");
            _exit(0);
          }
          std::this_thread::sleep_for(kSignalPollInterval / 5);
        }
      }) {}

}  // namespace graft::cli
