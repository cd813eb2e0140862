#pragma once

#include <csignal>

namespace graft {

// The signals that ask a program to stop: Ctrl-C, `kill` and Kubernetes, a terminal that closes, the warnings that
// batch schedulers send before a time limit, and a limit on CPU time. SIGPIPE is left out, as a server must survive it.
inline constexpr int kStopSignals[] = {SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU};

}  // namespace graft
