#include "base/spelling.h"

namespace graft {

// This definition is weak, so that a program can replace it.
[[gnu::weak]] std::string program_spelling(std::string_view option, const std::optional<std::string>& value) {
  return fmt::format("--{}{}", option, value ? " " + *value : "");
}

}  // namespace graft
