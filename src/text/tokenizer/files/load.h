// Finds the tokenizer of a model folder, whichever files hold it.
#pragma once

#include <string>

#include "base/files.h"

namespace graft::text {

// Whether the folder has a vocabulary in any of the forms that Tokenizer::load reads.
bool has_tokenizer(const fs::path& model_folder);

// Returns the text of the folder's tokenizer.json, or of one that is converted from its other files.
std::string tokenizer_json(const fs::path& model_folder);

}  // namespace graft::text
