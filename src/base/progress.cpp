#include "base/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "base/events.h"
#include "base/log.h"

namespace graft {
namespace {

constexpr double kSecondsBetweenBars = 0.1;
constexpr double kSecondsBetweenLines = 10;
constexpr int64_t kBarWidth = 20;

size_t terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

Progress::Progress(std::string label, int64_t total, Unit unit, int64_t done)
    : label_(std::move(label)), total_(total), unit_(unit), done_at_start_(done) {}

Progress::~Progress() {
  if (bar_showing_) std::fputc('\n', stderr);
}

void Progress::update(int64_t done, std::string_view note) {
  const bool terminal = log::is_terminal();
  const double now = watch_.seconds();
  const double interval = terminal || events::are_wanted() ? kSecondsBetweenBars : kSecondsBetweenLines;
  if (done != total_ && now - last_shown_ < interval) return;
  last_shown_ = now;

  const double rate = static_cast<double>(done - done_at_start_) / std::max(now, 1e-9);
  std::string text = unit_ == Unit::kBytes ? fmt::format("{} of {}  {}/s", format_bytes(done), format_bytes(total_),
                                                         format_bytes(static_cast<int64_t>(rate)))
                                           : fmt::format("{}/{}", done, total_);
  if (!note.empty()) text += fmt::format("  {}", note);
  if (done >= total_) {
    text += fmt::format("  took {}", format_duration(now));
  } else if (rate > 0) {
    text += fmt::format("  {} left", format_duration(static_cast<double>(total_ - done) / rate));
  }
  if (events::are_wanted())
    return events::send("progress", {{"label", label_}, {"done", done}, {"total", total_}, {"text", text}});
  if (!terminal) return log::info("{} {}", label_, text);

  const int64_t filled = std::clamp<int64_t>(done * kBarWidth / std::max<int64_t>(total_, 1), 0, kBarWidth);
  text = fmt::format("{} [{:<{}}] {}", label_, std::string(filled, '='), kBarWidth, text);
  text.resize(std::min(text.size(), terminal_columns() - 1));  // A wrapped line can't be redrawn.
  std::fprintf(stderr, "\r\033[K%s", text.c_str());
  bar_showing_ = true;
}

std::string format_bytes(int64_t bytes) {
  const auto amount = static_cast<double>(bytes);
  if (bytes >= 1 << 30) return fmt::format("{:.2f} GiB", amount / (1 << 30));
  if (bytes >= 1 << 20) return fmt::format("{:.0f} MiB", amount / (1 << 20));
  if (bytes >= 1 << 10) return fmt::format("{:.0f} KiB", amount / (1 << 10));
  return fmt::format("{} B", bytes);
}

std::string format_duration(double seconds) {
  const auto whole = static_cast<int64_t>(seconds);
  if (whole >= 3600) return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
  return fmt::format("{}:{:02}", whole / 60, whole % 60);
}

}  // namespace graft
