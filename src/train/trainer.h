#pragma once

#include <functional>

#include "model/schedule.h"
#include "train/optimizer.h"

namespace graft::train {

// A rank cuts this many of a step's tokens, or a row more, into micro-batches at once.
inline constexpr int64_t kChunkTokens = 1 << 17;

struct StepReport {
  double loss = 0;               // The mean over the step's trained tokens, plus any auxiliary loss.
  double gradient_norm = 0;      // Before clipping.
  std::optional<int64_t> zeros;  // In the gradient.
  int64_t tokens = 0;
  int64_t trained_tokens = 0;
  bool applied = false;  // A step whose loss or gradient isn't finite changes nothing.
};

// A copy of any list of examples. One whose examples are on disk is never read all at once.
struct Examples {
  using Read = std::function<data::Example(size_t row)>;

  Examples(size_t count, Read at) : count(count), at(std::move(at)) {}
  template <class List>
  Examples(List list) : count(list.size()), at([list = std::move(list)](size_t row) { return list[row]; }) {}

  size_t count;
  Read at;
};

// The rows of one step, read when they are needed.
struct StepRows {
  using DropoutKey = std::function<uint64_t(size_t row)>;

  StepRows(Examples examples, DropoutKey dropout_key)
      : examples(std::move(examples)), dropout_key(std::move(dropout_key)) {}
  // The rows' examples must outlive the step.
  StepRows(const std::vector<model::Row>& rows)
      : examples(rows.size(), [rows](size_t row) { return *rows[row].example; }),
        dropout_key([rows](size_t row) { return rows[row].dropout_seed; }) {}

  Examples examples;
  DropoutKey dropout_key;
};

// A step whose rows have been counted. A large one is cut into chunks of consecutive rows, of which one at a time is in
// memory, so that memory doesn't grow with the batch size.
struct PreparedStep {
  StepRows rows;
  std::vector<size_t> chunk_ends;
  std::vector<model::Batch> first_batches;  // This rank's part of the first chunk, on its way to the device.
  int64_t tokens = 0;                       // These count the whole step's.
  int64_t trained_tokens = 0;
};

// A step that the device may still be working on.
struct QueuedStep {
  int64_t tokens = 0;
  int64_t trained_tokens = 0;
  Tensor figures;  // Doubles: the loss, the gradient's norm and perhaps its zeros.

  StepReport report() const;  // Waits for it.
};

struct Evaluation {
  double loss = 0;  // The mean over trained tokens.
  int64_t trained_tokens = 0;
  int signal = 0;  // If not 0, this signal cut the evaluation short, and there is no loss.
};

// Returns the signal that asks the run to stop, or 0.
using SignalCheck = std::function<int()>;

// With dropout off. The ranks of `data` share the examples out. All of them call `agreed_signal` equally often, once
// before each micro-batch, and it must give them the same answer.
Evaluation evaluate(const model::Schedule& schedule, const Examples& examples, const model::Packing& packing,
                    const parallel::Group& data = {}, const SignalCheck& agreed_signal = {});

struct TrainerSettings {
  int64_t micro_batch_tokens = 0;
  int64_t recomputed_blocks = 0;
  model::Overlap overlap;
  bool shards_optimizer = false;
  bool counts_zeros = false;
  model::Documents documents;
  bool rows_end_in_target = false;
};

// Takes optimiser steps. A step sums the loss over its micro-batches and ranks and divides once, by all its trained
// tokens, so neither the cut nor the layout changes anything but rounding. All ranks make the same calls.
class Trainer {
 public:
  // `decoder` is this rank's shard, placed and refreshed.
  Trainer(model::Decoder& decoder, std::vector<model::Parameter> parameters, const ops::Backend& backend,
          parallel::Groups groups, const TrainerSettings& settings);

  // `rows` are the whole step's. Each is read here, so a bad one is found before the step starts.
  PreparedStep prepare(StepRows rows) const;
  // Never waits for the device, unless the model has experts. `update` has the step's rate, decay and number. A `clip`
  // of 0 turns clipping off. With a `loss_scale`, the backward pass starts from that times the mean loss, as fp16
  // needs.
  QueuedStep queue(const PreparedStep& step, const kernels::AdamWStep& update, double clip,
                   std::optional<double> loss_scale = {});
  StepReport step(const std::vector<model::Row>& rows, const kernels::AdamWStep& update, double clip) {
    return queue(prepare(rows), update, clip).report();
  }
  // Stops early on every rank once `own_signal` returns a signal on any of them.
  Evaluation evaluate(const Examples& examples, const SignalCheck& own_signal = {}) const;
  // The signal that any rank has received, or 0. Every rank must call it.
  int agree_on_signal(int own_signal) const;

  const FlatParameters& parameters() const { return parameters_; }
  const AdamW& optimizer() const { return optimizer_; }
  parallel::Groups groups() const { return groups_; }
  void set_overlap(model::Overlap overlap) { settings_.overlap = overlap; }
  void weights_changed() { decoder_.refresh(backend_, groups_.tensor); }

 private:
  model::Schedule schedule() const {
    return {decoder_, backend_, groups_.tensor, settings_.recomputed_blocks, settings_.overlap};
  }
  model::Packing packing(bool training) const;
  std::vector<model::Batch> batches_of(const PreparedStep& step, size_t chunk) const;
  Tensor balance(const PreparedStep& step, model::Routing& routing, double gradient_scale) const;
  Tensor accumulate(const PreparedStep& step, model::Routing* routing, double loss_scale);

  model::Decoder& decoder_;
  const ops::Backend& backend_;
  parallel::Groups groups_;
  TrainerSettings settings_;
  FlatParameters parameters_;
  AdamW optimizer_;
};

}  // namespace graft::train
