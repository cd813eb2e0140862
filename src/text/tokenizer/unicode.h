// Unicode helpers that classify and normalise characters as `tokenizers` does. They take valid UTF-8, unless noted.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "text/tokenizer/piece.h"

namespace graft::text {

inline constexpr std::string_view kSpaceMark = "\u2581";  // SentencePiece's "▁".

inline bool is_ascii(char byte) { return static_cast<uint8_t>(byte) < 0x80; }

inline size_t char_size(char first_byte) {
  const auto byte = static_cast<uint8_t>(first_byte);
  return byte < 0x80 ? 1 : byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
}

// These return the character that starts at byte `at`, and the one that ends there.
inline std::string_view char_at(std::string_view text, size_t at) { return text.substr(at, char_size(text[at])); }
std::string_view char_before(std::string_view text, size_t at);

int32_t code_point(std::string_view character);
std::string to_utf8(int32_t code);
// Returns the length of the longest prefix that is valid UTF-8. It accepts any bytes.
size_t valid_utf8_size(std::string_view bytes);

bool is_space(std::string_view character);
bool is_numeric(std::string_view character);

struct NormalForm {
  bool composed = false;       // The C of NFC.
  bool compatibility = false;  // The K of NFKC.
};

Piece normalize(const Piece& piece, NormalForm form, Rewrites& rewrites);
Piece lowercase(const Piece& piece, Rewrites& rewrites);

}  // namespace graft::text
