#include "model/schedule/schedule.h"

#include <c10/core/AutogradState.h>

#include <deque>

#include "model/schedule/stage_run.h"
#include "model/sharded/unit_walk.h"

namespace graft::model {
namespace {

// `x` is the last stage's result.
Tensor label_log_probabilities(const Decoder& decoder, const Pass& outputs, const Tensor& x) {
  const at::NoGradGuard no_grad;
  const int64_t chunk = decoder.loss_chunk(*outputs.runs[0].adapter);
  std::vector<Tensor> losses;
  for (const Tensor& rows : x.split(chunk))
    losses.push_back(decoder.losses(outputs, rows, std::ssize(losses) * chunk).each);
  return at::cat(losses).neg_();
}

// One batch's forward and backward pass, a stage at a time. Each call finishes the previous stage and starts the next,
// so it returns with an all-reduce in flight. One batch alone is plain tensor parallelism, and two that alternate are
// Domino's overlap.
class TrainingPass {
 public:
  TrainingPass(const Schedule& schedule, const Batch& batch)
      : schedule_(schedule),
        passes_(schedule, batch),
        kept_inputs_(schedule.decoder.stages.size()),
        x_(embedded_.detach(schedule.decoder.embed(passes_.tokens))) {
    for (size_t i = 0; i < schedule.decoder.stages.size(); ++i) runs_.emplace_back(schedule, i, passes_);
  }

  void forward(size_t i) {
    const ops::Stream stream = i == 0 ? ops::Stream{std::exchange(x_, {})} : output_of(i - 1);
    if (is_recomputed(i)) kept_inputs_[i] = stream.x;
    const at::AutoGradMode graph(!is_recomputed(i));
    runs_[i].start_forward(stream, input_trains(i));
  }

  // Runs the head forward and backward. Returns the loss, and keeps the gradient of the last stage's result.
  Tensor run_head(const BatchLoss& loss, double loss_scale) {
    const Tensor x = output_of(runs_.size() - 1).x;
    if (loss.of_logits) return backpropagate_logits(x, loss.of_logits(passes_.tokens.batch), loss_scale);
    if (!loss.of_labels) return backpropagate_cross_entropy(x, {}, loss_scale).sum;

    // By the chain rule, any loss has the gradient of a cross-entropy that weighs token t by -d loss / d log p_t. If
    // the head is frozen, that only scales row t of x's gradient, so the weights can be applied after a single pass.
    const bool is_frozen = schedule_.decoder.has_frozen_head(*passes_.outputs.runs[0].adapter);
    const Tensor log_probabilities = is_frozen ? backpropagate_cross_entropy(x, {}, loss_scale).each.neg()
                                               : label_log_probabilities(schedule_.decoder, passes_.outputs, x);
    const Tensor value = loss.of_labels(passes_.tokens.batch, log_probabilities.requires_grad_());
    value.backward();
    const Tensor weights = log_probabilities.grad().neg();
    if (is_frozen) {
      x_.mul_(weights.unsqueeze(1));
    } else {
      backpropagate_cross_entropy(x, weights, loss_scale);
    }
    return data_of(value);
  }

  void recompute(size_t i) {
    if (is_recomputed(i)) runs_[i].start_forward({std::exchange(kept_inputs_[i], {})}, input_trains(i));
  }

  void backward(size_t i) {
    Tensor d_output = i + 1 == runs_.size() ? std::exchange(x_, {}) : runs_[i + 1].finish_backward();
    if (is_recomputed(i)) runs_[i].finish_forward(/*feeds_next=*/false);
    runs_[i].start_backward(std::move(d_output));
  }

  void finish() { embedded_.backward(runs_[0].finish_backward()); }

 private:
  bool is_recomputed(size_t i) const { return schedule_.decoder.stages[i].block < schedule_.recomputed_blocks; }
  bool input_trains(size_t i) const { return i > 0 || embedded_.needs_gradient(); }
  ops::Stream output_of(size_t i) {
    const at::AutoGradMode graph(!is_recomputed(i));
    return runs_[i].finish_forward(/*feeds_next=*/true);
  }

  // Calls backward(rows, first) for each run of x's rows, and collects their gradients in x_.
  template <class Backward>
  void backpropagate_by_rows(const Tensor& x, int64_t chunk, const Backward& backward) {
    std::vector<Tensor> gradients;
    for (const Tensor& rows : x.split(chunk)) {
      ops::Inlet inlet;
      backward(inlet.attach(rows, schedule_.backend), std::ssize(gradients) * chunk);
      gradients.push_back(inlet.take_gradient());
    }
    x_ = gradients.size() == 1 ? gradients[0] : at::cat(gradients);
  }

  ops::TokenLosses backpropagate_cross_entropy(const Tensor& x, const Tensor& weights, double loss_scale) {
    const Decoder& decoder = schedule_.decoder;
    std::vector<Tensor> each, sums;
    backpropagate_by_rows(x, decoder.loss_chunk(*passes_.outputs.runs[0].adapter),
                          [&](const Tensor& rows, int64_t first) {
                            const ops::TokenLosses losses = decoder.losses(passes_.outputs, rows, first, weights);
                            (losses.sum * loss_scale).backward();
                            each.push_back(losses.each);
                            sums.push_back(data_of(losses.sum).view(1));
                          });
    return {each.size() == 1 ? each[0] : at::cat(each), at::cat(sums).sum()};
  }

  Tensor backpropagate_logits(const Tensor& x, const BatchLoss::OfLogits& loss_of, double loss_scale) {
    std::vector<Tensor> losses;
    backpropagate_by_rows(x, kLogitRows, [&](const Tensor& rows, int64_t first) {
      const Tensor logits = schedule_.decoder.logits_of_rows(passes_.outputs, rows, first);
      const auto [loss, gradient] = loss_of(first, data_of(logits));
      logits.backward(loss_scale == 1 ? gradient : gradient.mul_(loss_scale));
      losses.push_back(loss.view(1));
    });
    return at::cat(losses).sum();
  }

  const Schedule& schedule_;
  BatchPasses passes_;
  std::deque<StageRun> runs_;
  std::vector<Tensor> kept_inputs_;
  ops::Outlet embedded_;
  Tensor x_;  // First the embedded tokens, and later the gradient of the last stage's result.
};

// An idle batch has no loss. But a loss of logits may run a teacher, whose collectives this rank must join too.
Tensor idle_loss(const Schedule& schedule, const Batch& batch, const BatchLoss& loss) {
  if (loss.of_logits) loss.of_logits(batch);
  return at::zeros({}, schedule.backend.activations().dtype(at::kFloat));
}

// One batch's forward pass without gradients, up to the head. The head can be used for as long as this object lives.
class ScoringPass {
 public:
  ScoringPass(const Schedule& schedule, const Batch& batch) : walk_(schedule.decoder, UnitWalk::Route::kForward) {
    const at::NoGradGuard no_grad;
    const Decoder& decoder = schedule.decoder;
    const bool has_outputs = batch.outputs.numel() > 0;
    if (!batch.is_idle()) passes_.emplace(schedule, batch);
    walk_.next();
    ops::Stream stream{passes_ ? decoder.embed(passes_->tokens) : Tensor()};
    for (size_t i = 0; i < decoder.stages.size(); ++i) {
      walk_.next();
      if (!passes_ || (!has_outputs && computes_only_outputs(decoder, i, batch))) continue;
      StageRun run(schedule, i, *passes_);
      run.start_forward(stream, /*x_needs_gradient=*/false);
      stream = run.finish_forward(/*feeds_next=*/true);
    }
    walk_.next();
    if (has_outputs) x_ = stream.x;
  }

  // The last stage's result. It is undefined if the batch has no outputs, as when it is only the middle of a long
  // prompt.
  const Tensor& x() const { return x_; }
  const Pass& outputs() const { return passes_.value().outputs; }

 private:
  UnitWalk walk_;
  std::optional<BatchPasses> passes_;
  Tensor x_;
};

}  // namespace

Tensor Schedule::train(std::span<const Batch> batches, const BatchLoss& loss, double loss_scale,
                       const BlockDone& block_done) const {
  const std::vector<Stage>& stages = decoder.stages;
  // Otherwise each of the many small backward passes would be handed to a GPU's own thread, and awaited.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  UnitWalk walk(decoder, UnitWalk::Route::kForwardAndBackward);
  walk.next();
  std::deque<TrainingPass> passes;
  for (const Batch& batch : batches) {
    if (!batch.is_idle()) passes.emplace_back(*this, batch);
  }
  for (size_t i = 0; i < stages.size(); ++i) {
    walk.next();
    for (TrainingPass& pass : passes) pass.forward(i);
  }
  walk.next();
  std::vector<Tensor> losses;
  losses.reserve(batches.size());
  for (TrainingPass& pass : passes) losses.push_back(pass.run_head(loss, loss_scale).view(1));
  for (const Batch& batch : batches.subspan(passes.size())) losses.push_back(idle_loss(*this, batch, loss).view(1));
  for (size_t i = stages.size(); i-- > 0;) {
    walk.next();
    for (TrainingPass& pass : passes) pass.recompute(i);
    for (TrainingPass& pass : passes) pass.backward(i);
    if (block_done && i + 1 < stages.size() && stages[i + 1].block > stages[i].block) block_done(stages[i + 1].block);
  }
  walk.next();
  for (TrainingPass& pass : passes) pass.finish();
  if (block_done) block_done(0);
  walk.finish();
  return at::cat(losses).sum();
}

Tensor Schedule::loss(const Batch& batch, const BatchLoss& loss) const {
  if (!loss.of_logits) {
    const Tensor values = log_probabilities(batch);
    return loss.of_labels && !batch.is_idle() ? loss.of_labels(batch, values) : values.sum().neg();
  }
  const BatchLoss::OfLogits loss_of = loss.of_logits(batch);
  const auto logits_of = deferred_logits(batch);
  std::vector<Tensor> losses = {at::zeros({1}, backend.activations().dtype(at::kFloat))};
  const int64_t outputs = batch.outputs.numel();
  for (int64_t first = 0; first < outputs; first += kLogitRows)
    losses.push_back(loss_of(first, logits_of({first, std::min(kLogitRows, outputs - first)})).loss.view(1));
  return at::cat(losses).sum();
}

std::function<Tensor(ops::Range)> Schedule::deferred_logits(Batch batch) const {
  const auto kept = std::make_shared<const Batch>(std::move(batch));
  return [&model = decoder, kept, pass = std::make_shared<const ScoringPass>(*this, *kept)](ops::Range outputs) {
    const at::NoGradGuard no_grad;
    return model.logits_of_rows(pass->outputs(), rows_of(pass->x(), outputs), outputs.first);
  };
}

Tensor Schedule::log_probabilities(const Batch& batch) const {
  const ScoringPass pass(*this, batch);
  if (!pass.x().defined()) return at::zeros({0}, backend.activations().dtype(at::kFloat));
  return label_log_probabilities(decoder, pass.outputs(), pass.x());
}

std::vector<Tensor> Schedule::logits(const Batch& batch) const {
  const at::NoGradGuard no_grad;
  const ScoringPass pass(*this, batch);
  return pass.x().defined() ? decoder.logits(pass.outputs(), pass.x()) : std::vector<Tensor>(batch.adapters.size());
}

void Schedule::route(const Batch& batch) const { const ScoringPass pass(*this, batch); }

}  // namespace graft::model
