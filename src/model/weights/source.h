// A model source gives a config and tensors, in whatever encoding they are stored. load_decoder builds a decoder from
// any of them, and make_ready then takes its weights to a device.
#pragma once

#include <memory>

#include "model/config.h"
#include "model/tensor_source.h"

namespace graft::model {

struct ModelSource {
  Config config;
  std::unique_ptr<TensorSource> tensors;
};

// A Hugging Face model folder, in safetensors or PyTorch's format, perhaps quantised by bitsandbytes. Its matrices are
// views of the mapped files.
ModelSource open_model(const fs::path& folder);

// A model with no weights yet. Its norms and biases are at their start, and its matrices have a shape but no memory.
ModelSource blank_model(Config config);

}  // namespace graft::model
