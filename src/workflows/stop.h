// How a workflow learns that it should stop. Signal handlers belong to the program, so a workflow only polls.
#pragma once

#include <exception>
#include <functional>

namespace graft::workflows {

// Returns the number of the signal that has asked the work to stop, or 0.
using StopSignal = std::function<int()>;

// A workflow calls this when it starts work that must not be killed half way. The program listens for signals for as
// long as a copy of the result lives.
using ListenForStop = std::function<StopSignal()>;

inline StopSignal never_stop() {
  return [] { return 0; };
}

// Thrown to unwind an export that a signal has stopped, so that it leaves nothing half written.
struct Interrupted : std::exception {
  explicit Interrupted(int number) : signal(number) {}
  int signal;
};

}  // namespace graft::workflows
