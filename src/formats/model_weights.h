// Which files of a model's or an adapter's folder hold its weights, and reading them in whichever format they are.
#pragma once

#include "formats/weights_file.h"

namespace graft::formats {

struct WeightFiles {
  std::vector<std::string> names;                     // The files' names inside the folder, sorted.
  std::map<std::string, std::string> file_of_tensor;  // This is empty for a model in one file.
};

// In transformers' order of preference: model.safetensors, the shards that model.safetensors.index.json names,
// pytorch_model.bin, or the shards that pytorch_model.bin.index.json names. Throws an InputError if there is none.
WeightFiles find_model_weights(const fs::path& folder);
// The tensors are views of the files: see weights_file.h.
NamedTensors read_model_weights(const fs::path& folder);

// Returns the path of adapter_model.safetensors, or of adapter_model.bin if the folder has only that.
fs::path find_adapter_weights(const fs::path& folder);
// Copies each tensor of a .safetensors or .bin file into its own memory, so that the file may change afterwards.
NamedTensors copy_weights(const fs::path& file);

}  // namespace graft::formats
