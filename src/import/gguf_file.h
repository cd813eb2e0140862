// Reads GGUF, llama.cpp's container. ggml's own reader aborts on some damaged files, so only its types are used.
// docs/limits.md lists the limits.
#pragma once

#include "base/settings.h"
#include "formats/weights_file.h"
#include "ops/weight.h"

namespace graft::importing {

struct GgufTensor {
  std::vector<int64_t> shape;  // In row-major order.
  ops::Weight rows;            // The tensor as [all its other axes, its last axis]. It is a view of the file.
};

struct GgufFile {
  std::string name;
  uint64_t header_checksum = 0;
  Json metadata;  // Each key is whole, such as "llama.block_count". A number that isn't finite is null.
  std::map<std::string, GgufTensor> tensors;

  // The metadata whose keys start with `prefix` and a dot, by the rest of their keys.
  Settings settings_under(const std::string& prefix) const;
};

// Throws an InputError if the file is damaged, cut short or past a limit.
GgufFile read_gguf(const fs::path& path);

}  // namespace graft::importing
