// A decoder with its adapter folded in, as the tensors of a Hugging Face checkpoint.
#pragma once

#include "model/decoder.h"

namespace graft::model {

struct MergedTensor {
  std::string name;
  std::vector<int64_t> shape;
  // In f32, and in the checkpoint's own layout. Nothing is kept: ask for one tensor at a time.
  std::function<Tensor()> compute;
};

struct MergedModel {
  // The base's config.json without its quantization_config, and with what the adapter changes: the vocabulary, the
  // tying of the head, and the switches for biases. Its dtype is still the base's.
  Json config_json;
  Config config;  // The same, as read_config would give it.
  at::ScalarType base_type;
  std::vector<MergedTensor> tensors;  // A tied head has none.
};

// Merges into the decoder's weights as they are, so into dequantised NF4 if it was quantised. DoRA needs
// Decoder::refresh first, if a tensor is to be computed. Throws an InputError if the family has no place for a
// lora_bias. It reads no weights itself, so it also serves as a check before training.
MergedModel merge(const Decoder& decoder, const fs::path& base_folder);

// The update that turns a table's own rows into `rows`, for tools that take a LoRA on a table but no trained rows. Its
// rank is the number of rows and its scale is 1. All of the rows must lie inside the table.
LowRank rows_as_low_rank(const Projection& table, const TokenRows& rows);

}  // namespace graft::model
