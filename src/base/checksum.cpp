#include "base/checksum.h"

#include <fmt/format.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace graft {

uint64_t checksum(std::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

std::string file_checksum(const fs::path& path) {
  constexpr size_t kPieceBytes = 4 << 20;
  const MappedFile file(path);
  XXH3_state_t state;
  XXH3_64bits_reset(&state);
  for (size_t offset = 0; offset < file.bytes().size(); offset += kPieceBytes) {
    const std::string_view piece = file.bytes().substr(offset, kPieceBytes);
    XXH3_64bits_update(&state, piece.data(), piece.size());
    file.release(piece);
  }
  return fmt::format("{:016x}", XXH3_64bits_digest(&state));
}

}  // namespace graft
