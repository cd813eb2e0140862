// The tokenizer of a model folder in one form, whichever files hold it.
#pragma once

#include <string>

#include "base/files.h"

namespace graft::text {

// Whether the folder has a vocabulary in any of the forms that Tokenizer::load reads.
bool has_tokenizer(const fs::path& model_folder);

// The text of the folder's tokenizer.json, or of the one that its other files stand for.
std::string tokenizer_json(const fs::path& model_folder);

}  // namespace graft::text
