#include "train/trainer.h"

#include <cmath>

namespace graft::train {
namespace {

// This rank's share, which may be none.
std::vector<model::Batch> own_batches(std::vector<model::Row> rows, const model::Packing& packing,
                                      const parallel::Group& data) {
  std::erase_if(rows, [](const model::Row& row) { return row.example->trained_tokens() == 0; });
  return model::make_batches(model::deal_evenly(std::move(rows), data.size())[data.rank()], packing);
}

double summed(const Tensor& value, const parallel::Group& group) {
  group.sum(value);
  return value.item<double>();
}

}  // namespace

Evaluation evaluate(const model::Schedule& schedule, std::span<const data::Example> examples,
                    const model::Packing& packing, const parallel::Group& data) {
  constexpr size_t kRowsAtOnce = 256;  // Cutting is quadratic in the rows.
  const Tensor loss = at::zeros({1}, at::kDouble);
  int64_t trained_tokens = 0;
  for (size_t first = 0; first < examples.size(); first += kRowsAtOnce) {
    std::vector<model::Row> rows;
    for (const data::Example& example : examples.subspan(first, std::min(kRowsAtOnce, examples.size() - first))) {
      rows.push_back({&example});
      trained_tokens += example.trained_tokens();
    }
    for (const model::Batch& batch : own_batches(std::move(rows), packing, data))
      loss.add_(schedule.summed_loss(batch));
  }
  return {summed(loss, data) / static_cast<double>(trained_tokens), trained_tokens};
}

Trainer::Trainer(model::Decoder& decoder, std::vector<model::Parameter> parameters, const ops::Backend& backend,
                 parallel::Groups groups, const TrainerSettings& settings)
    : decoder_(decoder),
      groups_(groups),
      settings_(settings),
      schedule_{decoder, backend, groups.tensor, settings.recomputed_blocks, settings.overlap},
      parameters_(std::move(parameters), backend, groups),
      optimizer_(parameters_, backend, groups.data, settings.shards_optimizer) {
  weights_changed();
}

model::Packing Trainer::packing(bool training) const {
  model::Packing packing = decoder_.packing(settings_.micro_batch_tokens, training);
  packing.in_pairs = training && schedule_.overlap.batches;
  packing.documents = settings_.documents;
  packing.ends_in_target = settings_.rows_end_in_target;
  return packing;
}

// Takes the first pass of model::Routing, and returns the auxiliary loss.
double Trainer::balance(std::vector<model::Batch>& batches, model::Routing& routing, double gradient_scale) const {
  const model::Mixture& mixture = decoder_.config.mixture;
  const Tensor sums = at::zeros({2, mixture.experts}, parameters_.weights().options().dtype(at::kDouble));
  routing = {sums[0], sums[1]};
  for (model::Batch& batch : batches) {
    batch.routing = &routing;
    schedule_.route(batch);
  }
  groups_.data.sum(sums);
  const Tensor rows = routing.choices.sum() / mixture.chosen;
  const Tensor slope = routing.choices * mixture.experts * mixture.balancing_weight / rows.square();
  // Every shard adds it to the router's gradient, which is then summed over them.
  routing.gradient = (slope * gradient_scale / groups_.tensor.size()).to(at::kFloat);
  return slope.dot(routing.probabilities).item<double>();
}

// During the last backward pass, each bucket of gradients sets off as soon as it is complete.
Tensor Trainer::accumulate(std::span<const model::Batch> batches, double loss_scale) {
  Tensor loss = at::zeros({1}, parameters_.weights().options().dtype(at::kDouble));
  while (!batches.empty()) {
    const size_t count = std::min<size_t>(schedule_.overlap.batches ? 2 : 1, batches.size());
    loss += schedule_.train(batches.first(count), loss_scale, [&](int64_t block) {
      if (count == batches.size()) parameters_.start_sums(block);
    });
    batches = batches.subspan(count);
  }
  parameters_.finish_sums();
  return loss;
}

StepReport Trainer::step(std::vector<model::Row> rows, kernels::AdamWStep update, double clip,
                         std::optional<double> loss_scale) {
  StepReport report;
  for (const model::Row& row : rows) {
    report.tokens += row.example->size();
    report.trained_tokens += row.example->trained_tokens();
  }
  const auto count = static_cast<double>(report.trained_tokens);
  const double scale = loss_scale.value_or(count);  // The buffer will hold this times the mean loss's gradient.

  std::vector<model::Batch> batches = own_batches(std::move(rows), packing(/*training=*/true), groups_.data);
  model::Routing routing;
  if (decoder_.config.mixture.balances) report.loss = balance(batches, routing, scale);
  report.loss += summed(accumulate(batches, scale / count), groups_.data) / count;
  report.gradient_norm = parameters_.norm(parameters_.gradients()) / scale;
  report.applied = std::isfinite(report.loss) && std::isfinite(report.gradient_norm);
  if (!report.applied) {
    parameters_.gradients().zero_();
    return report;
  }
  if (settings_.counts_zeros) report.zeros = parameters_.zeros(parameters_.gradients());
  // As PyTorch clips.
  update.gradient_scale = (clip > 0 ? std::min(1.0, clip / (report.gradient_norm + 1e-6)) : 1.0) / scale;
  optimizer_.step(update);
  weights_changed();
  return report;
}

}  // namespace graft::train
