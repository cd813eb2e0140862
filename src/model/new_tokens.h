// Growing the vocabulary, and finding the rows that pretraining never reached.
#pragma once

#include "formats/lora_config.h"
#include "model/decoder.h"

namespace graft::model {

struct NewTokens {
  std::vector<int64_t> ids;  // Whose rows train. Any that the tables gain train too.
  int64_t first_new = 0;     // Rows from here on start at the mean of the earlier ones.
  int64_t vocabulary = 0;    // No less than the model's.
};

// A table that trains whole grows. A frozen one stays as it is, under rows that `config` then lists as PEFT's
// trainable tokens. `config` is null in full fine-tuning.
void add_tokens(Decoder& decoder, const NewTokens& tokens, formats::LoraConfig* config);

// Those of `ids` whose embedding is frozen and looks untrained: it is all but zero, the table's mean, or all but a copy
// of a row near it in the table, as reserved tokens are of each other.
std::vector<int64_t> untrained_tokens(const Decoder& decoder, std::span<const int64_t> ids);

}  // namespace graft::model
