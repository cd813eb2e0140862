// Finds and opens a model, in any form in which a user may name one.
#pragma once

#include "hub/hub.h"
#include "model/layers/decoder.h"

namespace graft::workflows {

// Like hub::resolve_model, but the result is always a folder: a GGUF file gets one in Graft's cache.
hub::ModelFolder find_model(const std::string& source, hub::ModelFiles files = hub::ModelFiles::kAll);

// The rest take a folder that find_model has returned.

model::Decoder load_base(const fs::path& folder);
// Returns the folder's path, or that of the GGUF file that it stands for.
std::string name_of_model_in(const fs::path& folder);
// Throws an InputError that opens with `cause` if the weights are quantised. `name` is the user's for the model.
void check_can_train_whole(const fs::path& folder, const std::string& name, const std::string& cause);

}  // namespace graft::workflows
