#pragma once

#include "formats/weights_file.h"

namespace graft::formats {

// Reads a dict of tensors from torch.save, in the zip format or the one before PyTorch 1.6. As with torch.load's
// weights_only, no code runs: a pickle that refers to anything but tensors and plain containers is an InputError.
// The tensors are contiguous. They are views of the file (see weights_file.h), unless they are unaligned or strided.
NamedTensors torch_load(const fs::path& path);

}  // namespace graft::formats
