#include "train/trainer.h"

#include <cmath>

namespace graft::train {
namespace {

// This rank's share, which may be none.
std::vector<model::Batch> own_batches(std::vector<model::Row> rows, model::Packing packing, const ops::Backend& backend,
                                      const parallel::Group& data) {
  // Flash attention has no place for keys that several rows share.
  const bool shares_keys = backend.device().is_cpu() && backend.activations().dtype() == at::kFloat;
  packing.shares_prefix &= shares_keys;
  packing.shares_trunks &= shares_keys;
  std::erase_if(rows, [](const model::Row& row) { return row.example->trained_tokens() == 0; });
  std::vector<model::Batch> batches =
      model::make_batches(model::deal_evenly(std::move(rows), data.size())[data.rank()], packing);
  for (model::Batch& batch : batches) batch.upload(backend);
  return batches;
}

// `examples` are the step's rows from `first` on.
std::vector<model::Row> keyed_rows(const std::vector<data::Example>& examples, const StepRows& step, size_t first) {
  std::vector<model::Row> rows(examples.size());
  for (size_t i = 0; i < examples.size(); ++i) rows[i] = {&examples[i], step.dropout_key(first + i)};
  return rows;
}

int64_t largest_over(const parallel::Group& group, int64_t value) {
  const Tensor values = at::tensor(value);
  group.all_reduce_max(values);
  return *values.data_ptr<int64_t>();
}

Tensor zero_sum(const ops::Backend& backend) { return at::zeros({1}, backend.activations().dtype(at::kDouble)); }

}  // namespace

Evaluation evaluate(const model::Schedule& schedule, const Examples& examples, const model::Packing& packing,
                    const parallel::Group& data, const SignalCheck& agreed_signal) {
  constexpr size_t kRowsAtOnce = 256;  // Cutting is quadratic in the rows.
  const Tensor loss = zero_sum(schedule.backend);
  int64_t trained_tokens = 0;
  for (size_t next = 0; next < examples.count;) {
    std::vector<data::Example> chunk;
    int64_t tokens = 0;
    while (next < examples.count && chunk.size() < kRowsAtOnce && tokens < kChunkTokens * data.size()) {
      chunk.push_back(examples.at(next++));
      tokens += chunk.back().size();
      trained_tokens += chunk.back().trained_tokens();
    }
    std::vector<model::Row> rows(chunk.size());
    for (size_t i = 0; i < chunk.size(); ++i) rows[i] = {&chunk[i]};
    const std::vector<model::Batch> batches = own_batches(std::move(rows), packing, schedule.backend, data);
    // A rank that has fewer micro-batches than the others must still join each of their checks for a signal.
    const int64_t rounds = agreed_signal ? largest_over(data, std::ssize(batches)) : std::ssize(batches);
    for (int64_t round = 0; round < rounds; ++round) {
      if (const int signal = agreed_signal ? agreed_signal() : 0; signal != 0) return {.signal = signal};
      if (round < std::ssize(batches)) loss.add_(schedule.summed_loss(batches[round]));
    }
  }
  data.all_reduce(loss);
  return {loss.item<double>() / static_cast<double>(trained_tokens), trained_tokens};
}

Trainer::Trainer(model::Decoder& decoder, std::vector<model::Parameter> parameters, const ops::Backend& backend,
                 parallel::Groups groups, const TrainerSettings& settings)
    : decoder_(decoder),
      backend_(backend),
      groups_(groups),
      settings_(settings),
      parameters_(std::move(parameters), backend, groups),
      optimizer_(parameters_, backend, groups.data, settings.shards_optimizer) {
  // The embedding may have moved, and a tied head would keep its old memory alive.
  decoder.vocabulary.head.weight = decoder.vocabulary.head_in_use(decoder.config).weight;
}

model::Packing Trainer::packing(bool training) const {
  model::Packing packing = decoder_.packing(settings_.micro_batch_tokens, training);
  packing.in_pairs = training && settings_.overlap.batches;
  packing.documents = settings_.documents;
  packing.ends_in_target = settings_.rows_end_in_target;
  return packing;
}

int Trainer::agree_on_signal(int own_signal) const { return static_cast<int>(largest_over(groups_.all, own_signal)); }

Evaluation Trainer::evaluate(const Examples& examples, const SignalCheck& own_signal) const {
  SignalCheck agreed_signal;
  if (own_signal) agreed_signal = [&] { return agree_on_signal(own_signal()); };
  return train::evaluate(schedule(), examples, packing(/*training=*/false), groups_.data, agreed_signal);
}

std::vector<model::Batch> Trainer::batches_of(const PreparedStep& step, size_t chunk) const {
  if (chunk == 0) return step.first_batches;
  const size_t first = step.chunk_ends[chunk - 1];
  std::vector<data::Example> examples(step.chunk_ends[chunk] - first);
  for (size_t i = 0; i < examples.size(); ++i) examples[i] = step.rows.examples.at(first + i);
  return own_batches(keyed_rows(examples, step.rows, first), packing(/*training=*/true), backend_, groups_.data);
}

// Takes the first pass of model::Routing, and returns the auxiliary loss.
Tensor Trainer::balance(const PreparedStep& step, model::Routing& routing, double gradient_scale) const {
  const model::Mixture& mixture = decoder_.config.mixture;
  const Tensor sums = at::zeros({2, mixture.experts}, parameters_.weights().options().dtype(at::kDouble));
  routing = {sums[0], sums[1]};
  for (size_t chunk = 0; chunk < step.chunk_ends.size(); ++chunk) {
    for (model::Batch& batch : batches_of(step, chunk)) {
      batch.routing = &routing;
      schedule().route(batch);
    }
  }
  groups_.data.all_reduce(sums);
  const Tensor rows = routing.choices.sum() / mixture.chosen;
  const Tensor slope = routing.choices * mixture.experts * mixture.balancing_weight / rows.square();
  // Every shard adds it to the router's gradient, which is then summed over them.
  routing.gradient = (slope * gradient_scale / groups_.tensor.size()).to(at::kFloat);
  return slope.dot(routing.probabilities);
}

// During the last backward pass, each bucket of gradients sets off as soon as it is complete.
Tensor Trainer::accumulate(const PreparedStep& step, model::Routing* routing, double loss_scale) {
  Tensor loss = zero_sum(backend_);
  for (size_t chunk = 0; chunk < step.chunk_ends.size(); ++chunk) {
    std::vector<model::Batch> batches = batches_of(step, chunk);
    for (model::Batch& batch : batches) batch.routing = routing;
    for (std::span<const model::Batch> left = batches; !left.empty();) {
      const size_t count = std::min<size_t>(settings_.overlap.batches ? 2 : 1, left.size());
      const bool is_last = chunk + 1 == step.chunk_ends.size() && count == left.size();
      loss += schedule().train(left.first(count), loss_scale, [&](int64_t block) {
        if (is_last) parameters_.start_sums(block);
      });
      left = left.subspan(count);
    }
  }
  parameters_.finish_sums();
  return loss;
}

PreparedStep Trainer::prepare(StepRows rows) const {
  PreparedStep step{.rows = std::move(rows)};
  const Examples& examples = step.rows.examples;
  std::vector<data::Example> first_chunk;
  int64_t tokens_in_chunk = 0;
  for (size_t row = 0; row < examples.count; ++row) {
    data::Example example = examples.at(row);
    step.tokens += example.size();
    step.trained_tokens += example.trained_tokens();
    tokens_in_chunk += example.size();
    if (step.chunk_ends.empty()) first_chunk.push_back(std::move(example));
    if (tokens_in_chunk >= kChunkTokens * groups_.data.size() || row + 1 == examples.count) {
      step.chunk_ends.push_back(row + 1);
      tokens_in_chunk = 0;
    }
  }
  step.first_batches =
      own_batches(keyed_rows(first_chunk, step.rows, 0), packing(/*training=*/true), backend_, groups_.data);
  return step;
}

QueuedStep Trainer::queue(const PreparedStep& step, const kernels::AdamWStep& update, double clip,
                          std::optional<double> loss_scale) {
  const auto count = static_cast<double>(step.trained_tokens);
  const double scale = loss_scale.value_or(count);  // The buffer will hold this times the mean loss's gradient.

  model::Routing routing;
  const bool balances = decoder_.config.mixture.balances;
  const Tensor auxiliary = balances ? balance(step, routing, scale) : Tensor();
  const Tensor loss = accumulate(step, balances ? &routing : nullptr, scale / count);
  groups_.data.all_reduce(loss);
  loss.div_(count);
  if (auxiliary.defined()) loss.add_(auxiliary);
  const Tensor norm = parameters_.norm(parameters_.gradients()) / scale;
  std::vector<Tensor> figures = {loss, norm};
  if (settings_.counts_zeros) figures.push_back(parameters_.zeros(parameters_.gradients()));

  // As PyTorch clips.
  const Tensor kept = clip > 0 ? (clip / (norm + 1e-6)).clamp_max(1) : norm.new_ones({1});
  const Tensor skipped = (loss + norm).isfinite().logical_not();
  optimizer_.step(update, (kept / scale).masked_fill(skipped, NAN).to(at::kFloat));
  weights_changed();
  return {step.tokens, step.trained_tokens, at::cat(figures)};
}

StepReport QueuedStep::report() const {
  const Tensor read = figures.cpu();
  const double* values = read.data_ptr<double>();
  const bool applied = std::isfinite(values[0] + values[1]);
  const auto zeros = applied && read.numel() > 2 ? std::optional<int64_t>(std::llround(values[2])) : std::nullopt;
  return {values[0], values[1], zeros, tokens, trained_tokens, applied};
}

}  // namespace graft::train
