#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <string>

namespace graft {

// A failure while running (exit status 1). The message names the place, the cause and a way out.
class Error : public std::runtime_error {
 public:
  template <class... Args>
  explicit Error(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(message(format, fmt::make_format_args(args...))) {}

 private:
  static std::string message(fmt::string_view format, fmt::format_args args);
};

// Bad usage or bad input (exit status 2).
class InputError : public Error {
 public:
  using Error::Error;
};

}  // namespace graft
