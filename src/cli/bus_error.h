#pragma once

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <string_view>

namespace graft::cli {

// Reading a mapped file past its end raises SIGBUS, which happens if the file is overwritten or truncated meanwhile.
// After this call, that ends the process with a message and status 1. Writes are atomic, so nothing is left half done.
inline void stop_cleanly_on_truncated_files() {
  struct sigaction action{};
  action.sa_flags = SA_SIGINFO;
  action.sa_sigaction = [](int signal, siginfo_t* cause, void* /*context*/) {
    if (cause->si_code != BUS_ADRERR) {
      std::signal(signal, SIG_DFL);
      std::raise(signal);
      return;
    }
    static std::atomic_flag reported;  // Several threads may fault at once, and one of them ends the process.
    while (reported.test_and_set()) pause();
    constexpr std::string_view kMessage =
        "error: a file of weights or data was cut short while it was being read; start again once nothing writes to "
        "it\n";
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
    _exit(1);
  };
  sigaction(SIGBUS, &action, nullptr);
}

}  // namespace graft::cli
