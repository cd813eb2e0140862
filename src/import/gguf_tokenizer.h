// Translates a GGUF file's vocabulary and chat template to Hugging Face's files, so that text gets the ids that
// llama.cpp gives it.
#pragma once

#include "import/gguf_file.h"

namespace graft::importing {

// Returns each file's text by its name. There are none if the model has no tokenizer.
std::map<std::string, std::string> tokenizer_files_of(const GgufFile& file);

}  // namespace graft::importing
