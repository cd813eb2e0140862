#pragma once

#include <fmt/format.h>

#include <concepts>
#include <string>
#include <string_view>

namespace graft {

// Returns a number with its noun: "1 step", "2 steps". Give `plural` for a noun that doesn't just take an s.
std::string counted(std::integral auto count, std::string_view noun, std::string_view plural = {}) {
  if (count == 1) return fmt::format("1 {}", noun);
  return plural.empty() ? fmt::format("{} {}s", count, noun) : fmt::format("{} {}", count, plural);
}

}  // namespace graft
