// Carries tokens from the engine's thread to the one that asked for them, and cancellations back.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "infer/engine.h"

namespace graft::infer {

struct Replies::Channel {
  explicit Channel(size_t requests) : cancelled(requests) {}

  void send(Piece piece);
  void fail(std::exception_ptr cause);

  std::vector<std::atomic<bool>> cancelled;
  std::mutex mutex;  // It guards the members below.
  std::condition_variable changed;
  std::vector<Piece> pieces;
  std::exception_ptr failure;
};

}  // namespace graft::infer
