// GPT-2's byte-level alphabet, which writes each byte as one character. A printable Latin-1 byte stands for itself, and
// the others become U+0100 onwards, in order.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "text/tokenizer/unicode.h"

namespace graft::text {

inline constexpr auto kCodeOfByte = [] {
  std::array<int32_t, 256> codes{};
  int32_t spare = 256;
  for (int32_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    codes[byte] = printable ? byte : spare++;
  }
  return codes;
}();

// Returns the bytes that a byte-level token stands for, or nothing if it has a character outside the alphabet.
inline std::optional<std::string> spelled_bytes(std::string_view token) {
  static constexpr auto kByteOfCode = [] {
    std::array<int32_t, 512> bytes{};
    bytes.fill(-1);
    for (int32_t byte = 0; byte < 256; ++byte) bytes[kCodeOfByte[byte]] = byte;
    return bytes;
  }();
  std::string bytes;
  for (size_t at = 0; at < token.size(); at += char_size(token[at])) {
    const size_t code = code_point(char_at(token, at));
    if (code >= kByteOfCode.size() || kByteOfCode[code] < 0) return std::nullopt;
    bytes += static_cast<char>(kByteOfCode[code]);
  }
  return bytes;
}

}  // namespace graft::text
