#pragma once

#include "formats/weights_file.h"

namespace graft::formats {

using Metadata = std::map<std::string, std::string>;  // A header's __metadata__.

// The tensors are read-only views of the file: see weights_file.h.
// Throws an InputError if the file is damaged or cut short.
NamedTensors read_safetensors(const fs::path& path);
Metadata read_safetensors_metadata(const fs::path& path);
void write_safetensors(const fs::path& path, const NamedTensors& tensors, const Metadata& metadata = {});

// A tensor that is computed only when it is written, so that a file can be larger than memory.
struct PlannedTensor {
  std::string name;
  std::vector<int64_t> shape;
  at::ScalarType type;
  std::function<Tensor()> compute;

  int64_t bytes() const;
};

void stream_safetensors(const fs::path& path, std::vector<PlannedTensor> tensors, const Metadata& metadata = {});

// Writes `model.safetensors`, or shards and their index; model_weights.h reads them.
// A shard holds at most `shard_bytes`, but a tensor that is larger gets a shard of its own.
void write_model_weights(const fs::path& folder, const std::vector<PlannedTensor>& tensors, int64_t shard_bytes);

// Removes a floating-point tensor of this shape from `tensors`, or throws an InputError that opens with `place`.
Tensor take_tensor(NamedTensors& tensors, const std::string& name, at::IntArrayRef shape, const std::string& place);

}  // namespace graft::formats
