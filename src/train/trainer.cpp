#include "train/trainer.h"

#include <cmath>

namespace graft::train {
namespace {

// Takes the first pass of model::Routing and returns the auxiliary loss. The gradient is that of the loss times
// `trained_tokens`, since the step divides by them.
double balance(const model::Schedule& schedule, std::vector<model::Batch>& batches, model::Routing& routing,
               int64_t trained_tokens) {
  const model::Config& config = schedule.decoder.config;
  const auto options = batches[0].ids.options().dtype(at::kDouble);
  routing = {at::zeros({config.mixture.experts}, options), at::zeros({config.mixture.experts}, options)};
  double rows = 0;
  for (model::Batch& batch : batches) {
    batch.routing = &routing;
    schedule.route(batch);
    rows += static_cast<double>(batch.ids.numel() * config.blocks);
  }
  const Tensor slope = routing.choices * config.mixture.experts * config.mixture.balancing_weight / (rows * rows);
  routing.gradient = (slope * trained_tokens).to(at::kFloat);
  return slope.dot(routing.probabilities).item<double>();
}

}  // namespace

Evaluation evaluate(const model::Schedule& schedule, std::span<const data::Example> examples,
                    int64_t micro_batch_tokens) {
  constexpr size_t kRowsAtOnce = 256;  // Cutting is quadratic in the rows.
  Evaluation result;
  for (size_t first = 0; first < examples.size(); first += kRowsAtOnce) {
    std::vector<model::Row> rows;
    for (const data::Example& example : examples.subspan(first, std::min(kRowsAtOnce, examples.size() - first))) {
      rows.push_back({&example});
      result.trained_tokens += example.trained_tokens();
    }
    for (const model::Batch& batch : model::make_batches(std::move(rows), schedule.decoder.packing(micro_batch_tokens, /*training=*/false))) {
      result.loss += schedule.summed_loss(batch).item<double>();
    }
  }
  result.loss /= static_cast<double>(result.trained_tokens);
  return result;
}

Trainer::Trainer(model::Decoder& decoder, std::vector<model::Parameter> parameters, const ops::Backend& backend,
                 const parallel::Group& group, const MemoryPlan& plan)
    : decoder_(decoder),
      schedule_{decoder, backend, group, plan.recomputed_blocks},
      micro_batch_tokens_(plan.micro_batch_tokens),
      optimizer_(std::move(parameters), backend) {}

StepReport Trainer::step(std::vector<model::Row> rows, kernels::AdamWStep update, double clip) {
  StepReport report;
  for (const model::Row& row : rows) {
    report.tokens += row.example->size();
    report.trained_tokens += row.example->trained_tokens();
  }
  std::vector<model::Batch> batches =
      model::make_batches(std::move(rows), decoder_.packing(micro_batch_tokens_, /*training=*/true));
  model::Routing routing;
  if (decoder_.config.mixture.balances) report.loss = balance(schedule_, batches, routing, report.trained_tokens);
  std::vector<Tensor> losses(batches.size());
  std::ranges::transform(batches, losses.begin(), [&](const model::Batch& batch) { return schedule_.train(batch).view(1); });
  const auto count = static_cast<double>(report.trained_tokens);
  report.loss += at::cat(losses).sum(at::kDouble).item<double>() / count;
  report.gradient_norm = optimizer_.gradient_norm() / count;
  report.applied = std::isfinite(report.loss) && std::isfinite(report.gradient_norm);
  if (!report.applied) {
    optimizer_.discard_gradients();
    return report;
  }
  update.gradient_scale =
      (clip > 0 ? std::min(1.0, clip / (report.gradient_norm + 1e-6)) : 1.0) / count;  // As PyTorch clips.
  optimizer_.step(update);
  weights_changed();
  return report;
}

}  // namespace graft::train
