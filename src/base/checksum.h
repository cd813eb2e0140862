#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/files.h"

namespace graft {

// Returns the 64-bit XXH3 hash, which detects damage and edits, not forgery.
uint64_t checksum(std::string_view bytes, uint64_t seed = 0);
// Returns the file's hash in hexadecimal. It reads in pieces, so a large file never becomes resident.
std::string file_checksum(const fs::path& path);

}  // namespace graft
