// The one batch shape: a flat run of tokens cut into segments, with no padding and no mask.
#pragma once

#include "data/example.h"
#include "ops/backend.h"

namespace graft::model {

struct Routing;

// What all the rows of a step start with (a system prompt) is computed twice, however many batches the step takes.
// The first batch holds it and publishes its keys and values. Those in the middle borrow them, and the gradient
// collects there. The last holds it again, and settles up by sending that gradient back through it.
struct SharedPrefix {
  enum class Role { kNone, kPublish, kBorrow, kSettle };

  Role role = Role::kNone;
  int64_t length = 0;
  std::shared_ptr<std::vector<Tensor>> keys_values;  // For each block.
};

struct Batch {
  Tensor ids;          // int64 [tokens]
  Tensor positions;    // int64 [tokens]
  Tensor row_lengths;  // int64 [tokens]: the positions that each token's row spans.
  Tensor noise;        // int64 [tokens]: each token's dropout key. Undefined turns dropout off.
  std::vector<ops::Segment> segments;
  Tensor bounds;   // See ops::Attention.
  Tensor outputs;  // int64: the tokens whose prediction is wanted.
  Tensor labels;   // int64: what each of those should predict. Undefined when generating.

  SharedPrefix prefix;
  Routing* routing = nullptr;  // While the experts are being balanced.

  // When generating: for each block, keys and values [cache rows, 2 * key width]; and where the batch's are in them.
  std::span<const Tensor> cache;
  ops::Pages pages;

  // Starts the tensors on their way to the backend's device.
  void upload(const ops::Backend& backend);
};

struct Row {
  const data::Example* example = nullptr;
  uint64_t dropout_seed = 0;  // Its dropout depends on this alone, not on the batch that it lands in.
};

// The tokens of an example that a batch holds: those from its last target on can't affect the loss.
int64_t needed_tokens(const data::Example& example);

// How many tokens all the rows start with, short of any whose prediction is trained. It is 0 if a row has branches:
// a segment can attend to only one run of earlier keys, and a branch's is its trunk.
int64_t common_prefix(std::span<const Row> rows);

// What starts afresh after the end of a document, inside a row.
struct Documents {
  int64_t end_token = -1;
  bool reset_positions = false;
  bool reset_attention = false;
};

struct Packing {
  int64_t most_tokens = 0;  // In a batch. A longer row is a batch of its own.
  bool shares_prefix = true;
  bool dropout = false;
  bool whole_rows = false;  // Not only their needed_tokens.
  bool in_pairs = false;    // An even number of batches of about one size, which will run two at a time.
  Documents documents;
  bool shares_trunks = false;   // Whether a row's branches attend to its trunk. Otherwise each repeats it.
  bool ends_in_target = false;  // A row's last token is no input, as in a pretraining sample.
};

// Into `count` groups of about the same number of tokens.
std::vector<std::vector<Row>> deal_evenly(std::vector<Row> rows, int64_t count);

// Deals rows into as few batches as it readily can. They must be run in order.
std::vector<Batch> make_batches(std::vector<Row> rows, const Packing& packing);

}  // namespace graft::model
