// A GGUF file's tensors, under the names and in the order that a Hugging Face checkpoint has them.
#pragma once

#include "import/gguf_file.h"
#include "model/weights/source.h"

namespace graft::importing {

// Quantised matrices stay packed. Most are views of the file, and those whose rows llama.cpp reorders are copied.
model::ModelSource open_gguf_model(GgufFile file, model::Config config);

}  // namespace graft::importing
