#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/files.h"

namespace graft {

// XXH3, 64 bits. It detects damage and edits, not forgery.
uint64_t checksum(std::string_view bytes, uint64_t seed = 0);
// In hexadecimal. Reads in pieces, so a large file never becomes resident.
std::string file_checksum(const fs::path& path);

}  // namespace graft
