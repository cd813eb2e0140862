// A run.yaml ends in a comment with its checksum. Each start of a run rewrites the file, and can tell by that comment
// whether it would lose someone's edit.
#pragma once

#include <fmt/format.h>

#include <string>

#include "base/checksum.h"

namespace graft {

inline constexpr std::string_view kChecksumComment = "# Checksum of the lines above as Graft wrote them: ";

inline std::string with_checksum(const std::string& yaml) {
  return fmt::format("{}{}{:016x}\n", yaml, kChecksumComment, checksum(yaml));
}

inline bool matches_its_checksum(const std::string& yaml) {
  return yaml == with_checksum(yaml.substr(0, yaml.rfind(kChecksumComment)));
}

}  // namespace graft
