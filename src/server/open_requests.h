// Tracks the requests under way, for a graceful shutdown.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>

#include "server/api/api_error.h"

namespace graft::server {

class OpenRequests {
 public:
  using Ticket = std::shared_ptr<void>;  // The request is open until the last copy is destroyed.

  Ticket admit() {
    {
      const std::lock_guard lock(mutex_);
      check_admitting();
      ++open_;
    }
    return {nullptr, [this](void*) {
              const std::lock_guard lock(mutex_);
              if (--open_ == 0) none_open_.notify_all();
            }};
  }

  void check_admitting() const {
    if (draining_) refuse();
  }
  // Throws once drain() has timed out. An open request calls this regularly.
  void check_in_time() const {
    if (overdue_) refuse();
  }

  // Admits no more requests, and waits for the open ones. Those that outlast `timeout` fail at their next check.
  void drain(std::chrono::milliseconds timeout) {
    std::unique_lock lock(mutex_);
    draining_ = true;
    none_open_.wait_for(lock, timeout, [&] { return open_ == 0; });
    overdue_ = true;
  }

 private:
  [[noreturn]] static void refuse() {
    throw ApiError({.status = 503, .code = "shutting_down"}, "the server is shutting down");
  }

  std::mutex mutex_;
  std::condition_variable none_open_;
  int64_t open_ = 0;
  std::atomic<bool> draining_ = false, overdue_ = false;
};

}  // namespace graft::server
