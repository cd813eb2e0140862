// The rows of one optimiser step, and this rank's micro-batches of them.
#pragma once

#include <functional>

#include "model/schedule/schedule.h"
#include "train/rollouts.h"

namespace graft::train {

// A rank packs this many of a step's tokens, or a row more, into micro-batches at once.
inline constexpr int64_t kChunkTokens = 1 << 17;

// Any list of examples. One whose examples are on disk is never read all at once.
struct Examples {
  using Read = std::function<data::Example(size_t row)>;

  Examples(size_t count, Read at) : count(count), at(std::move(at)) {}
  template <class List>
  Examples(List list) : count(list.size()), at([list = std::move(list)](size_t row) { return list[row]; }) {}

  size_t count;
  Read at;
};

// The rows of one step, which are read when they are needed.
struct StepRows {
  using DropoutSeed = std::function<uint64_t(size_t row)>;

  StepRows(Examples examples, DropoutSeed dropout_seed)
      : examples(std::move(examples)), dropout_seed(std::move(dropout_seed)) {}
  // The rows' examples must outlive the step.
  StepRows(const std::vector<model::Row>& rows)
      : examples(rows.size(), [rows](size_t row) { return *rows[row].example; }),
        dropout_seed([rows](size_t row) { return rows[row].dropout_seed; }) {}

  Examples examples;
  DropoutSeed dropout_seed;
  std::shared_ptr<Rollouts> rollouts;  // It is null unless the model sampled the answers.
};

// A large step is divided into chunks of consecutive rows. Only the first and one other are in memory at a time, so
// memory doesn't grow with the batch size.
class Step {
 public:
  using Visit = std::function<void(const model::Batch& batch, const Tensor& log_probabilities)>;

  // `rows` are the whole step's, and the ranks of `data` divide them. Each is read here, so a bad one is found before
  // the step starts. See Objective for `rows_together`.
  Step(StepRows rows, const model::Packing& packing, int64_t rows_together, const ops::Backend& backend,
       const parallel::Group& data);

  // These three count the whole step, on all ranks.
  int64_t rows() const { return static_cast<int64_t>(rows_.examples.count); }
  int64_t tokens() const { return tokens_; }
  int64_t trained_tokens() const { return trained_tokens_; }

  const Examples& examples() const { return rows_.examples; }
  const std::shared_ptr<Rollouts>& rollouts() const { return rows_.rollouts; }
  const model::Adapter& adapter() const { return *packing_.adapter; }
  const parallel::Group& data_group() const { return *data_; }
  // Returns a step of other rows, which is packed and divided as this one is.
  Step with_examples(Examples others) const;

  size_t chunks() const { return chunk_ends_.size(); }
  // This rank's micro-batches of a chunk, on their way to the device. There may be none. They must be run in order.
  // With Packing::in_lockstep, all the ranks must call it, and get equally many.
  std::vector<model::Batch> batches(size_t chunk) const;

  // Runs this rank's micro-batches under any adapter, without gradients or dropout, and shows `visit` the
  // log-probabilities of each one's labels. Under model::no_adapter(), that scores the rows with the base model.
  void score(const model::Schedule& schedule, const model::Adapter& adapter, const Visit& visit) const;

 private:
  std::vector<model::Batch> pack(const std::vector<data::Example>& examples, size_t first_row) const;

  StepRows rows_;
  model::Packing packing_;
  int64_t rows_together_;
  const ops::Backend* backend_;
  const parallel::Group* data_;
  std::vector<size_t> chunk_ends_;
  std::vector<model::Batch> first_batches_;
  int64_t tokens_ = 0;
  int64_t trained_tokens_ = 0;
};

}  // namespace graft::train
