#pragma once

#include "formats/weights_file.h"

namespace graft::formats {

struct ZipEntry {
  uint64_t offset = 0;  // Of its bytes, which lie inside the file.
  uint64_t size = 0;
};

// The entries of a zip or zip64 archive, by name. They are used where they lie, so one that is compressed is an
// InputError. (LibTorch's own reader gives the offset of such an entry as if it weren't compressed.)
std::map<std::string, ZipEntry> read_zip_directory(const WeightsFile& file);

}  // namespace graft::formats
