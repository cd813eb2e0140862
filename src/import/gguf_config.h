// Translates a GGUF file's metadata to a config.json. Where llama.cpp has a default or ignores a key, so does this,
// since an adapter must be trained on the model that llama.cpp will run.
#pragma once

#include "import/gguf_file.h"

namespace graft::importing {

// Throws an InputError that lists the architectures if the file's is not among them.
Json config_of(const GgufFile& file);

}  // namespace graft::importing
