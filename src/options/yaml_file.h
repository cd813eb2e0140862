// Reads YAML files as people save them: Graft's config files and torchtune's.
#pragma once

#include <algorithm>

#include "base/files.h"

namespace graft {

// YAML may end its lines with CR alone, which yaml-cpp doesn't know. A text with a zero byte is UTF-16.
inline std::string read_yaml_file(const fs::path& file) {
  std::string text = read_file(file);
  if (text.find('\n') == std::string::npos && text.find('\0') == std::string::npos)
    std::ranges::replace(text, '\r', '\n');
  return text;
}

// Returns a hint to end a parse error with, for mistakes that are invisible or that the parser's message doesn't name.
inline std::string_view syntax_hint(std::string_view text) {
  if (text.find("\n\t") != std::string::npos) return "; indent with spaces, not tabs";
  if (text.find(":\u00a0") != std::string::npos) return "; a colon is followed by a no-break space, so type it again";
  return text.starts_with("```") ? "; remove the lines of ```" : "";
}

}  // namespace graft
