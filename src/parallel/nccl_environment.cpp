#include "parallel/nccl_environment.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "base/error.h"

namespace graft::parallel {
namespace {

// Copies until it is asked to stop and nothing is left to read.
void forward(const std::stop_token& stop, int from, int to) {
  constexpr int kPollMilliseconds = 100;
  std::array<char, 4096> piece{};
  for (;;) {
    const bool is_stopping = stop.stop_requested();
    pollfd readable{from, POLLIN};
    if (poll(&readable, 1, is_stopping ? 0 : kPollMilliseconds) > 0) {
      if (const ssize_t bytes = read(from, piece.data(), piece.size()); bytes > 0)
        std::ignore = write(to, piece.data(), bytes);
    } else if (is_stopping) {
      return;
    }
  }
}

}  // namespace

NcclEnvironment::NcclEnvironment() {
  // The tensor-parallel and data-parallel communicators run at once, which can deadlock unless their kernels start in
  // the same order on every GPU.
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*replace=*/0);
  if (std::getenv("NCCL_DEBUG") == nullptr || std::getenv("NCCL_DEBUG_FILE") != nullptr) return;
  // NCCL truncates the file that it is given, so that must be a pipe and not standard error itself.
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw Error("no pipe could be opened for NCCL's log; unset NCCL_DEBUG");
  log_reader_ = Descriptor(ends[0]);
  log_writer_ = Descriptor(ends[1]);
  errors_ = Descriptor::copy_of(STDERR_FILENO);
  setenv("NCCL_DEBUG_FILE", fmt::format("/proc/{}/fd/{}", getpid(), ends[1]).c_str(), /*replace=*/0);
  forwarder_ = std::jthread(forward, ends[0], errors_.number());
}

}  // namespace graft::parallel
