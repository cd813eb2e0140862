#include "data/readers/xlsx/cell_text.h"

#include <charconv>

#include "text/tokenizer/unicode.h"

namespace graft::data {

std::string without_cell_escapes(std::string_view stored) {
  constexpr size_t kEscapeSize = 7;
  const auto unit_at = [&](size_t at) {
    const std::string_view escape = stored.substr(at, kEscapeSize);
    uint16_t unit = 0;
    const bool is_escape = escape.size() == kEscapeSize && escape.starts_with("_x") && escape.ends_with('_') &&
                           std::from_chars(&escape[2], &escape[6], unit, 16).ptr == &escape[6];
    return is_escape ? unit : -1;
  };
  std::string plain;
  for (size_t at = 0; at < stored.size();) {
    int32_t code = stored[at] == '_' ? unit_at(at) : -1;
    if (code >> 10 == 0xD800 >> 10 && unit_at(at + kEscapeSize) >> 10 == 0xDC00 >> 10) {
      at += kEscapeSize;
      code = 0x10000 + ((code - 0xD800) << 10) + (unit_at(at) - 0xDC00);
    }
    if (code < 0 || (code >= 0xD800 && code < 0xE000)) {
      plain += stored[at++];
    } else {
      plain += text::to_utf8(code);
      at += kEscapeSize;
    }
  }
  return plain;
}

}  // namespace graft::data
