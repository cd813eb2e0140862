// The rest of Graft takes a model as a folder. So a GGUF file gets one, which has its settings and its tokenizer as
// Hugging Face's files, and a link to the file itself for the weights.
#pragma once

#include "model/weights/source.h"

namespace graft::importing {

// Returns the file's folder inside `cache`, and makes it if need be.
fs::path folder_for_gguf(const fs::path& file, const fs::path& cache);

// Returns the file that such a folder stands for, or nothing for any other folder.
std::optional<fs::path> gguf_file_in(const fs::path& folder);

// Like model::open_model, but it takes such a folder too.
model::ModelSource open_any_model(const fs::path& folder);

}  // namespace graft::importing
