#pragma once

#include <atomic>
#include <csignal>
#include <map>
#include <memory>

#include "base/signals.h"
#include "workflows/stop.h"

namespace graft::cli {

// While it lives, a signal that asks the program to stop is only noted, so that a run can finish its step and save. A
// second SIGINT ends the process.
class InterruptGuard {
 public:
  // Whether a write to a pipe that nobody reads any more also counts as a request to stop.
  enum class ClosedPipe { kLeftAlone, kStops };

  explicit InterruptGuard(ClosedPipe closed_pipe = ClosedPipe::kLeftAlone) {
    for (const int signal : kStopSignals) catch_signal(signal);
    if (closed_pipe == ClosedPipe::kStops) catch_signal(SIGPIPE);
  }
  InterruptGuard(const InterruptGuard&) = delete;
  InterruptGuard& operator=(const InterruptGuard&) = delete;
  ~InterruptGuard() {
    for (const auto& [signal, action] : earlier_actions_) sigaction(signal, &action, nullptr);
  }

  // Returns the first signal that came, or 0. Ctrl-C on a pipeline is followed by a SIGPIPE, which is only its
  // consequence.
  int signal() const { return received; }

 private:
  void catch_signal(int signal) {
    struct sigaction& earlier = earlier_actions_[signal];
    sigaction(signal, nullptr, &earlier);
    // `nohup` ignores SIGHUP so that the program goes on. A shell also ignores SIGINT in its background jobs, but
    // whoever then sends one means it.
    if (earlier.sa_handler == SIG_IGN && signal != SIGINT && signal != SIGTERM) return;
    struct sigaction action{};
    action.sa_handler = [](int number) {
      int none = 0;
      received.compare_exchange_strong(none, number);
    };
    action.sa_flags = static_cast<int>(signal == SIGINT ? SA_RESTART | SA_RESETHAND : SA_RESTART);
    sigaction(signal, &action, nullptr);
  }

  // A signal handler can reach nothing but a global, and it may run on another thread than the reader.
  static inline std::atomic<int> received = 0;
  static_assert(std::atomic<int>::is_always_lock_free);

  std::map<int, struct sigaction> earlier_actions_;
};

// Lets a workflow hold an InterruptGuard for as long as it needs one.
inline workflows::ListenForStop signal_listener(
    InterruptGuard::ClosedPipe closed_pipe = InterruptGuard::ClosedPipe::kLeftAlone) {
  return [closed_pipe]() -> workflows::StopSignal {
    return [guard = std::make_shared<InterruptGuard>(closed_pipe)] { return guard->signal(); };
  };
}

}  // namespace graft::cli
