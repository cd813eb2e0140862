// Growing the vocabulary, and finding the rows that pretraining never reached.
#pragma once

#include "formats/lora_config.h"
#include "model/layers/decoder.h"

namespace graft::model {

struct NewTokens {
  std::vector<int64_t> ids;  // The tokens whose rows train. So do any rows that the tables gain.
  int64_t first_new = 0;     // Rows from here on start at the mean of the earlier ones.
  int64_t vocabulary = 0;    // The new size, which is no less than the model's.
};

// For full fine-tuning: grows the base's own tables.
void add_tokens(Decoder& decoder, const NewTokens& tokens);

// For an adapter: a table that trains whole grows. A frozen one stays as it is, under token rows that `config` then
// lists as PEFT's trainable tokens.
void add_tokens(Adapter& adapter, const Decoder& decoder, const NewTokens& tokens, formats::LoraConfig& config);

// Returns those of `ids` whose embedding is frozen and looks untrained: it is all but zero, the table's mean, or all
// but a copy of a row near it in the table, as reserved tokens are of each other.
std::vector<int64_t> untrained_tokens(const Decoder& decoder, const Adapter& adapter, std::span<const int64_t> ids);

}  // namespace graft::model
