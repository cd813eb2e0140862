// The one batch shape: a flat run of tokens cut into segments, with no padding and no mask.
#pragma once

#include "data/example.h"
#include "ops/backend.h"

namespace graft::model {

struct Batch {
  Tensor ids;        // int64 [tokens]
  Tensor positions;  // int64 [tokens]
  Tensor noise;      // int64 [tokens]: each token's dropout key. Undefined turns dropout off.
  std::vector<ops::Segment> segments;
  Tensor outputs;  // int64: the tokens whose prediction is wanted.
  Tensor labels;   // int64: what each of those should predict. Undefined when generating.

  // When generating: for each block, keys and values [cache rows, 2 * key width]; and each token's row in them.
  std::span<const Tensor> cache;
  Tensor cache_rows;
};

struct Row {
  const data::Example* example = nullptr;
  uint64_t noise_key = 0;  // Its dropout depends on this alone, not on the batch that it lands in.
};

// The tokens of an example that a batch holds: those from its last target on can't affect the loss.
int64_t needed_tokens(const data::Example& example);

// Without dropout, what a row has in common with the start of the first row (a system prompt) is computed once.
Batch make_batch(std::span<const Row> rows, bool dropout);

// Deals rows into as few batches of `most_tokens` as it readily can. A longer row is a batch of its own.
std::vector<std::vector<Row>> cut_into_batches(std::vector<Row> rows, int64_t most_tokens, bool dropout);

}  // namespace graft::model
