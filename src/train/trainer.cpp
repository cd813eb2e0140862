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

Tensor zero_sum(const ops::Backend& backend) { return at::zeros({1}, backend.activations().dtype(at::kDouble)); }

}  // namespace

Evaluation evaluate(const model::Schedule& schedule, const Examples& examples, const model::Packing& packing,
                    const parallel::Group& data) {
  constexpr size_t kRowsAtOnce = 256;  // Cutting is quadratic in the rows.
  const Tensor loss = zero_sum(schedule.backend);
  int64_t trained_tokens = 0;
  for (size_t first = 0; first < examples.count; first += kRowsAtOnce) {
    std::vector<data::Example> part(std::min(kRowsAtOnce, examples.count - first));
    std::vector<model::Row> rows;
    for (data::Example& example : part) {
      example = examples.at(first + rows.size());
      rows.push_back({&example});
      trained_tokens += example.trained_tokens();
    }
    for (const model::Batch& batch : own_batches(std::move(rows), packing, schedule.backend, data))
      loss.add_(schedule.summed_loss(batch));
  }
  data.sum(loss);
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

// Takes the first pass of model::Routing, and returns the auxiliary loss.
Tensor Trainer::balance(std::vector<model::Batch>& batches, model::Routing& routing, double gradient_scale) const {
  const model::Mixture& mixture = decoder_.config.mixture;
  const Tensor sums = at::zeros({2, mixture.experts}, parameters_.weights().options().dtype(at::kDouble));
  routing = {sums[0], sums[1]};
  for (model::Batch& batch : batches) {
    batch.routing = &routing;
    schedule().route(batch);
  }
  groups_.data.sum(sums);
  const Tensor rows = routing.choices.sum() / mixture.chosen;
  const Tensor slope = routing.choices * mixture.experts * mixture.balancing_weight / rows.square();
  // Every shard adds it to the router's gradient, which is then summed over them.
  routing.gradient = (slope * gradient_scale / groups_.tensor.size()).to(at::kFloat);
  return slope.dot(routing.probabilities);
}

// During the last backward pass, each bucket of gradients sets off as soon as it is complete.
Tensor Trainer::accumulate(std::span<const model::Batch> batches, double loss_scale) {
  Tensor loss = zero_sum(backend_);
  while (!batches.empty()) {
    const size_t count = std::min<size_t>(settings_.overlap.batches ? 2 : 1, batches.size());
    loss += schedule().train(batches.first(count), loss_scale, [&](int64_t block) {
      if (count == batches.size()) parameters_.start_sums(block);
    });
    batches = batches.subspan(count);
  }
  parameters_.finish_sums();
  return loss;
}

PreparedStep Trainer::prepare(std::vector<model::Row> rows) const {
  PreparedStep step{.rows = std::ssize(rows)};
  for (const model::Row& row : rows) {
    step.tokens += row.example->size();
    step.trained_tokens += row.example->trained_tokens();
  }
  step.batches = own_batches(std::move(rows), packing(/*training=*/true), backend_, groups_.data);
  return step;
}

QueuedStep Trainer::queue(PreparedStep step, const kernels::AdamWStep& update, double clip,
                          std::optional<double> loss_scale) {
  const auto count = static_cast<double>(step.trained_tokens);
  const double scale = loss_scale.value_or(count);  // The buffer will hold this times the mean loss's gradient.

  model::Routing routing;
  const Tensor auxiliary = decoder_.config.mixture.balances ? balance(step.batches, routing, scale) : Tensor();
  const Tensor loss = accumulate(step.batches, scale / count);
  groups_.data.sum(loss);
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
