#include "train/trainer.h"

#include <cmath>

#include "model/adapters/dora.h"
#include "model/adapters/joining.h"
#include "ops/collectives.h"
#include "train/objectives/load_balancing.h"

namespace graft::train {
namespace {

FlatParameters flatten(const model::Decoder& decoder, model::Adapter& adapter, std::vector<model::Parameter> parameters,
                       const ops::Backend& backend, parallel::Groups groups) {
  model::shard_trained_matrices(decoder, adapter, parameters);
  return {std::move(parameters), backend, groups, decoder.fully_sharded};
}

}  // namespace

Trainer::Trainer(const model::Decoder& decoder, model::Adapter& adapter, std::vector<model::Parameter> parameters,
                 const ops::Backend& backend, parallel::Groups groups, TrainerSettings settings)
    : decoder_(decoder),
      adapter_(adapter),
      backend_(backend),
      groups_(groups),
      settings_(std::move(settings)),
      parameters_(flatten(decoder, adapter, std::move(parameters), backend, groups)),
      optimizer_(parameters_, backend, groups.data, settings_.shards_optimizer && !decoder.fully_sharded) {
  model::refresh_joined_factors(adapter_, decoder_, backend_);
}

model::Packing Trainer::packing(bool training) const {
  model::Packing packing = decoder_.packing(adapter_, settings_.micro_batch_tokens, training);
  packing.in_pairs = training && settings_.overlap.batches;
  packing.documents = settings_.documents;
  packing.ends_in_target = settings_.rows_end_in_target;
  settings_.objective->adjust(packing);
  return packing;
}

void Trainer::weights_changed() {
  model::refresh_dora(adapter_, decoder_, backend_, groups_.tensor);
  model::refresh_joined_factors(adapter_, decoder_, backend_);
}

int Trainer::agree_on_signal(int own_signal) const { return static_cast<int>(ops::max_over(groups_.all, own_signal)); }

Evaluation Trainer::evaluate(const Examples& examples, const SignalCheck& own_signal) const {
  SignalCheck agreed_signal;
  if (own_signal) agreed_signal = [&] { return agree_on_signal(own_signal()); };
  return train::evaluate(schedule(), examples, packing(/*training=*/false), *settings_.objective, groups_.data,
                         agreed_signal);
}

Step Trainer::prepare(StepRows rows) const {
  return {std::move(rows), packing(/*training=*/true), settings_.objective->rows_together(), backend_, groups_.data};
}

// During the last backward pass, each bucket of gradients is all-reduced as soon as it is complete.
void Trainer::accumulate_gradients(const Step& step, const StepSums& sums, model::Routing* routing, double loss_scale) {
  const model::BatchLoss loss = sums.batch_loss();
  for (size_t chunk = 0; chunk < step.chunks(); ++chunk) {
    std::vector<model::Batch> batches = step.batches(chunk);
    for (model::Batch& batch : batches) batch.routing = routing;
    for (std::span<const model::Batch> left = batches; !left.empty();) {
      const size_t count = std::min<size_t>(settings_.overlap.batches ? 2 : 1, left.size());
      const bool is_last = chunk + 1 == step.chunks() && count == left.size();
      sums.add_loss(schedule().train(left.first(count), loss, loss_scale, [&](int64_t block) {
        if (is_last) parameters_.start_all_reduces(block);
      }));
      left = left.subspan(count);
    }
  }
  parameters_.finish_all_reduces();
}

QueuedStep Trainer::queue(const Step& step, const kernels::AdamWStep& update, double clip,
                          std::optional<double> loss_scale) {
  const Objective& objective = *settings_.objective;
  const StepSums sums(objective, objective.begin_step(step, schedule()), backend_);
  // The gradient buffer will hold this times the gradient of the step's loss.
  const double scale = loss_scale.value_or(sums.divisor());

  model::Routing routing;
  const bool balances = decoder_.config.mixture.balances;
  const Tensor auxiliary = balances ? balance_load(step, schedule(), groups_.data, scale, routing) : Tensor();
  accumulate_gradients(step, sums, balances ? &routing : nullptr, scale / sums.divisor());
  groups_.data.all_reduce(sums.sums());
  const Tensor loss_and_metrics = sums.sums() / sums.divisor();
  const Tensor loss = loss_and_metrics.slice(0, 0, 1);
  if (auxiliary.defined()) loss.add_(auxiliary);
  const double unscaling = scale / sums.gradient_factor();
  const Tensor norm = parameters_.norm(parameters_.gradients()) / unscaling;
  std::vector<Tensor> figures = {loss_and_metrics, norm};
  if (settings_.counts_zeros) figures.push_back(parameters_.zeros(parameters_.gradients()));

  // This is the factor of PyTorch's clip_grad_norm_.
  const Tensor clipping = clip > 0 ? (clip / (norm + 1e-6)).clamp_max(1) : norm.new_ones({1});
  const Tensor skipped = (loss + norm).isfinite().logical_not();
  optimizer_.step(update, (clipping / unscaling).masked_fill(skipped, NAN).to(at::kFloat));
  weights_changed();
  return {step.tokens(), step.trained_tokens(), objective.metric_names(),
          step.rollouts() ? step.rollouts()->metrics : Metrics(), at::cat(figures)};
}

StepReport QueuedStep::report() const {
  const Tensor on_host = figures.cpu();
  const std::span values(on_host.data_ptr<double>(), on_host.numel());
  size_t next = 0;
  StepReport report{
      .loss = values[next++], .tokens = tokens, .trained_tokens = trained_tokens, .metrics = known_metrics};
  for (const std::string& name : metric_names) report.metrics.emplace_back(name, values[next++]);
  report.gradient_norm = values[next++];
  report.applied = std::isfinite(report.loss + report.gradient_norm);
  if (report.applied && next < values.size()) report.zeros = std::llround(values[next]);
  return report;
}

}  // namespace graft::train
