// Messages for the user, on standard error. Results go to standard output and never through here.
#pragma once

#include <fmt/format.h>

#include <string_view>

namespace graft::log {

bool is_terminal();

// Writes one whole line, replacing a progress bar if one is showing.
void line(std::string_view prefix, fmt::string_view format, fmt::format_args args);

template <class... Args>
void info(fmt::format_string<Args...> format, Args&&... args) {
  line("", format, fmt::make_format_args(args...));
}

template <class... Args>
void warn(fmt::format_string<Args...> format, Args&&... args) {
  line("warning: ", format, fmt::make_format_args(args...));
}

}  // namespace graft::log
