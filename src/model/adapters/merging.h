// A base with an adapter folded in, as the tensors of a Hugging Face checkpoint.
#pragma once

#include "model/layers/decoder.h"

namespace graft::model {

struct MergedTensor {
  std::string name;
  std::vector<int64_t> shape;
  // Returns it in the checkpoint's own layout, and in f32 unless it is a mapped table. Nothing is kept, so ask for one
  // tensor at a time.
  std::function<Tensor()> compute;
};

struct MergedModel {
  // The base's, without its quantization_config, and with what the adapter changes: the vocabulary, the tying of the
  // head, and the settings for biases. The dtype in its JSON is still the base's.
  Config config;
  std::vector<MergedTensor> tensors;  // A tied head has none.
  formats::NamedTensors carried;      // The base's: see Decoder::carried.
  std::array<int64_t, 2> fp8_block;   // Of any of those that are in FP8.
};

// Merges into the base's weights as they are, so into dequantised NF4 if it was quantised. DoRA needs refresh_dora
// before a tensor is computed. Throws an InputError if the family has no place for a lora_bias. It reads no weights
// itself, so it also serves as a check before training. If the decoder is fully sharded, all the data-parallel ranks
// must call it, and then compute the same tensors in the same order.
MergedModel merge(const Decoder& decoder, const Adapter& adapter);

// The update that turns a table's own rows into `rows`, for tools that take a LoRA on a table but no trained rows. Its
// rank is the number of rows and its scale is 1. All of the rows must lie inside the table.
LowRank rows_as_low_rank(const ops::Weight& table, const TokenRows& rows);

}  // namespace graft::model
