#include "train/step.h"

#include "ops/collectives.h"

namespace graft::train {

Step::Step(StepRows rows, const model::Packing& packing, int64_t rows_together, const ops::Backend& backend,
           const parallel::Group& data)
    : rows_(std::move(rows)), packing_(packing), rows_together_(rows_together), backend_(&backend), data_(&data) {
  // Flash attention has no place for keys that several rows share.
  const bool shares_keys = backend.device().is_cpu() && backend.activations().dtype() == at::kFloat;
  packing_.shares_prefix &= shares_keys;
  packing_.shares_trunks &= shares_keys;

  const Examples& examples = rows_.examples;
  const auto group_size = static_cast<size_t>(std::max<int64_t>(rows_together, 1));
  TORCH_INTERNAL_ASSERT(examples.count % group_size == 0, "a step holds whole groups of rows");
  std::vector<data::Example> first_chunk;
  int64_t tokens_in_chunk = 0;
  for (size_t end = 1; end <= examples.count; ++end) {
    data::Example example = examples.at(end - 1);
    tokens_ += example.size();
    trained_tokens_ += example.trained_tokens();
    tokens_in_chunk += example.size();
    if (chunk_ends_.empty()) first_chunk.push_back(std::move(example));
    const bool is_full = tokens_in_chunk >= kChunkTokens * data.size() && end % group_size == 0;
    if (is_full || end == examples.count) {
      chunk_ends_.push_back(end);
      tokens_in_chunk = 0;
    }
  }
  first_batches_ = pack(first_chunk, 0);
}

std::vector<model::Batch> Step::pack(const std::vector<data::Example>& examples, size_t first_row) const {
  std::vector<model::Row> rows;
  for (size_t i = 0; i < examples.size(); ++i) {
    if (examples[i].trained_tokens() == 0) continue;
    const auto index = static_cast<int64_t>(first_row + i);
    rows.push_back({&examples[i], rows_.dropout_seed(index), index,
                    rows_together_ > 0 ? std::optional(index / rows_together_) : std::nullopt});
  }
  std::vector<model::Batch> batches =
      model::make_batches(model::divide_evenly(rows, data_->size())[data_->rank()], packing_);
  for (auto number = static_cast<int64_t>(first_row) << 32; model::Batch& batch : batches) {
    batch.number = number++;
    batch.upload(*backend_);
  }
  if (packing_.in_lockstep) batches.resize(ops::max_over(*data_, std::ssize(batches)), model::Batch::idle());
  return batches;
}

Step Step::with_examples(Examples others) const {
  return {{std::move(others), rows_.dropout_seed}, packing_, rows_together_, *backend_, *data_};
}

std::vector<model::Batch> Step::batches(size_t chunk) const {
  if (chunk > 0) {
    const size_t first = chunk_ends_[chunk - 1];
    std::vector<data::Example> examples(chunk_ends_[chunk] - first);
    for (size_t i = 0; i < examples.size(); ++i) examples[i] = rows_.examples.at(first + i);
    return pack(examples, first);
  }
  // Each pass over the step computes the shared prefix's keys and values anew, since its adapter may differ.
  std::vector<model::Batch> batches = first_batches_;
  const auto keys_values = std::make_shared<model::SharedPrefix::KeysValues>();
  for (model::Batch& batch : batches) batch.prefix.keys_values = keys_values;
  return batches;
}

void Step::score(const model::Schedule& schedule, const model::Adapter& adapter, const Visit& visit) const {
  for (size_t chunk = 0; chunk < chunks(); ++chunk) {
    for (model::Batch& batch : batches(chunk)) {
      batch.use(adapter);
      batch.dropout_seeds.reset();
      const Tensor log_probabilities = schedule.log_probabilities(batch);
      if (!batch.is_idle()) visit(batch, log_probabilities);
    }
  }
}

}  // namespace graft::train
