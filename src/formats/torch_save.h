#pragma once

#include "formats/safetensors.h"

namespace graft::formats {

// Writes a dict of tensors in f32, as torch.save does. torch.load can read it with weights_only and mmap.
void torch_save(const fs::path& path, const NamedTensors& tensors);

}  // namespace graft::formats
