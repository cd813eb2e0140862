#include "base/log.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>

namespace graft::log {

bool is_terminal() {
  const char* term = std::getenv("TERM");
  return isatty(STDERR_FILENO) == 1 && (term == nullptr || std::string_view(term) != "dumb");
}

void line(std::string_view prefix, fmt::string_view format, fmt::format_args args) {
  const auto text = fmt::format("{}{}{}\n", is_terminal() ? "\r\033[K" : "", prefix, fmt::vformat(format, args));
  std::fwrite(text.data(), 1, text.size(), stderr);
}

}  // namespace graft::log
