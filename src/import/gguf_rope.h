// Translates a GGUF file's RoPE to config.json's rope_parameters.
#pragma once

#include "import/gguf_file.h"

namespace graft::importing {

// `keys` are the architecture's metadata, and `head_size` is what partial_rotary_factor is a fraction of.
Json rope_parameters_of(const GgufFile& file, const Settings& keys, const std::string& architecture, int64_t head_size);

// The RoPE of Gemma 4's blocks that have no window.
Json proportional_rope_of(const GgufFile& file, const Settings& keys, int64_t head_size);

}  // namespace graft::importing
