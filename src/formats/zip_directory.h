#pragma once

#include "formats/weights_file.h"

namespace graft::formats {

struct ZipEntry {
  uint64_t offset = 0;  // The offset of the entry's bytes, which are known to lie inside the file.
  uint64_t size = 0;
};

// Lists the entries of a zip or zip64 archive, by name. They are mapped in place, so one that is compressed is an
// InputError. (LibTorch's own reader gives the offset of such an entry as if it weren't compressed.)
std::map<std::string, ZipEntry> read_zip_directory(const WeightsFile& file);

}  // namespace graft::formats
