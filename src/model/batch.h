// The one batch shape: a flat run of tokens that is divided into segments, with no padding and no mask.
#pragma once

#include <map>

#include "data/example.h"
#include "model/adapter.h"
#include "ops/backend.h"

namespace graft::model {

struct Routing;

// The tokens that all the rows of a step start with, such as a system prompt, are computed twice, however many batches
// the step takes. The first batch holds them, and stores their keys and values. The batches in the middle attend to
// those, and their gradient accumulates there. The last batch holds the tokens again, and backpropagates that gradient.
struct SharedPrefix {
  enum class Role { kNone, kFirst, kMiddle, kLast };
  using KeysValues = std::map<std::string, Tensor>;  // By the name of an attention stage.

  Role role = Role::kNone;
  int64_t length = 0;
  std::shared_ptr<KeysValues> keys_values;
};

// Consecutive tokens of a batch that use one adapter, and the outputs that lie among them.
struct AdapterRun {
  const Adapter* adapter = &no_adapter();
  ops::Range tokens, outputs;
};

struct Batch {
  Tensor ids;            // int64 [tokens]
  Tensor positions;      // int64 [tokens]
  Tensor row_lengths;    // int64 [tokens]: the number of positions that each token's row spans.
  Tensor dropout_seeds;  // int64 [tokens]. If it is undefined, dropout is off.
  std::vector<ops::Segment> segments;
  Tensor bounds;                        // See ops::Attention.
  Tensor outputs;                       // int64: the indices of the tokens whose predictions are wanted.
  Tensor labels;                        // int64: the token that each output should predict. Undefined when generating.
  std::vector<int64_t> output_rows;     // The Row::index of each output. Empty when generating.
  std::vector<int64_t> output_answers;  // Which of its row's answers each output belongs to.
  std::vector<AdapterRun> adapters;     // The runs cover the batch, in order. Their adapters must outlive it.

  double temperature = 1;  // The labels' log-probabilities are those of the logits divided by this.
  int64_t number = 0;      // Tells a step's batches apart, and is the same in each pass over the step.

  SharedPrefix prefix;
  Routing* routing = nullptr;  // This is set while the load of a mixture of experts is being balanced.

  // When generating, each stage has a cache of [rows, MixerTraits::cached_values], and `pages` says which of those rows
  // belong to each segment. Otherwise `cache` is empty.
  std::span<const Tensor> cache;
  ops::Pages pages;
  // Likewise each stage has f32 [slots, MixerTraits::state_values], and each segment has a slot.
  std::span<const Tensor> states;
  std::vector<int64_t> state_slots;

  // A batch of no tokens. Running it only joins in the collectives of fully sharded ranks that have more work.
  static Batch idle() { return {.ids = at::empty({0}, at::kLong), .outputs = at::empty({0}, at::kLong)}; }
  bool is_idle() const { return segments.empty(); }

  // Makes all the tokens use this adapter.
  void use(const Adapter& adapter);
  // Starts copying the tensors to the backend's device.
  void upload(const ops::Backend& backend);
};

struct Row {
  const data::Example* example = nullptr;
  uint64_t dropout_seed = 0;     // The row's dropout depends on this alone, and not on the batch that it lands in.
  int64_t index = 0;             // Its place in the step.
  std::optional<int64_t> group;  // Consecutive rows of one group are never put in different batches.
};

// The number of an example's tokens that a batch holds. Those from its last target on can't affect the loss.
int64_t needed_tokens(const data::Example& example);

// The number of tokens that all the rows start with, short of any whose prediction is trained. It is 0 if a row has
// branches, because a segment can attend to only one run of earlier keys, and a branch's is its trunk.
int64_t common_prefix(std::span<const Row> rows);

// What starts afresh after the end of a document, inside a row.
struct Documents {
  int64_t end_token = -1;
  bool reset_positions = false;
  bool reset_attention = false;
};

// How rows are packed into batches. Decoder::packing gives the settings that suit a model.
struct Packing {
  int64_t most_tokens = 0;  // The limit for one batch. A longer row is a batch of its own.
  bool shares_prefix = true;
  bool dropout = false;
  bool whole_rows = false;  // A batch holds all of a row's tokens, and not only its needed_tokens.
  bool in_pairs = false;    // Make an even number of batches of about one size, which will run two at a time.
  Documents documents;
  bool shares_trunks = false;   // A row's branches attend to its trunk. Otherwise each branch repeats the trunk.
  bool ends_in_target = false;  // A row's last token is not an input, as in a pretraining sample.
  const Adapter* adapter = &no_adapter();
  double temperature = 1;
  bool in_lockstep = false;  // Data-parallel ranks must run equally many batches, so some get idle ones.
};

// Divides the rows into `count` parts of about the same number of tokens.
std::vector<std::vector<Row>> divide_evenly(const std::vector<Row>& rows, int64_t count);

// Packs the rows into as few batches as it readily can. The batches must be run in order.
std::vector<Batch> make_batches(std::vector<Row> rows, const Packing& packing);

}  // namespace graft::model
