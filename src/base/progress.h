#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace graft {

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

// A bar with the time left on a terminal; elsewhere a plain line every few seconds, or an event (events.h).
class Progress {
 public:
  enum class Unit { kItems, kBytes };

  // `done` is the work finished earlier (a resumed run or download), which the rate leaves out.
  Progress(std::string label, int64_t total, Unit unit = Unit::kItems, int64_t done = 0);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void update(int64_t done, std::string_view note = {});

 private:
  std::string label_;
  int64_t total_;
  Unit unit_;
  int64_t done_at_start_;
  Stopwatch watch_;
  double last_shown_ = -1e9;
  bool bar_showing_ = false;
};

std::string format_bytes(int64_t bytes);      // "1.5 GiB"
std::string format_duration(double seconds);  // "3:07", "1:02:03"

}  // namespace graft
