#include "model/schedule.h"

#include "ops/autograd.h"

namespace graft::model {
namespace {

// One stage on one batch, in the steps that lie between its sums over ranks. All that goes in and out is plain data.
class StageRun {
 public:
  StageRun(const Stage& stage, const Pass& pass) : stage_(stage), pass_(pass) {}

  // Returns this rank's part of the sum that finish_forward needs.
  Tensor start_forward(const Tensor& x, bool x_needs_gradient) {
    const Tensor input = x_needs_gradient ? input_.attach(x, pass_.backend) : x;
    ops::Activation entered = stage_.enter(pass_, stage_.select(pass_, input));
    entered.value = entered_.detach(entered.value);
    if (entered_.needs_gradient()) entered.value = branch_.attach(entered.value, pass_.backend);
    residual_ = stage_.select(pass_, input);
    sum_ = stage_.partial(pass_, entered);
    return data_of(sum_);
  }

  Tensor finish_forward() {
    return output_.detach(stage_.finish(pass_, std::exchange(residual_, {}), std::exchange(sum_, {})));
  }

  // Returns this rank's part of the sum that finish_backward needs; undefined if nothing before the branch trains.
  Tensor start_backward(Tensor d_output) {
    output_.backward(std::move(d_output));
    return d_entered_ = branch_.take_gradient();
  }

  Tensor finish_backward() {
    entered_.backward(std::exchange(d_entered_, {}));
    return input_.take_gradient();
  }

 private:
  const Stage& stage_;
  const Pass& pass_;
  ops::Inlet input_, branch_;
  ops::Outlet entered_, output_;
  Tensor residual_, sum_, d_entered_;
};

Tensor forward(StageRun& run, const parallel::Group& group, const Tensor& x, bool x_needs_gradient) {
  group.start_sum(run.start_forward(x, x_needs_gradient))();
  return run.finish_forward();
}

Tensor backward(StageRun& run, const parallel::Group& group, Tensor d_output) {
  if (const Tensor part = run.start_backward(std::move(d_output)); part.defined()) group.start_sum(part)();
  return run.finish_backward();
}

Tensor forward_without_graph(const Stage& stage, const Pass& pass, const parallel::Group& group, const Tensor& x) {
  const at::NoGradGuard no_grad;
  StageRun run(stage, pass);
  return forward(run, group, x, false);
}

Tensor last_output(const Schedule& schedule, const Pass& pass) {
  Tensor x = schedule.decoder.embed(pass);
  for (const Stage& stage : schedule.decoder.stages) x = forward_without_graph(stage, pass, schedule.group, x);
  return x;
}

// Returns the summed loss, and replaces `x`, the last stage's output, with its gradient.
Tensor train_head(const Decoder& decoder, const Pass& pass, Tensor& x) {
  std::vector<Tensor> losses, gradients;
  for (int64_t first = 0; first < x.size(0); first += decoder.loss_chunk()) {
    ops::Inlet rows;
    const Tensor loss =
        decoder.summed_loss(pass, rows.attach(x.slice(0, first, first + decoder.loss_chunk()), pass.backend), first);
    loss.backward();
    losses.push_back(data_of(loss).view(1));
    gradients.push_back(rows.take_gradient());
  }
  x = gradients.size() == 1 ? gradients[0] : at::cat(gradients);
  return at::cat(losses).sum();
}

}  // namespace

Tensor Schedule::train(const Batch& batch) const {
  const Pass pass = decoder.begin(backend, batch);
  const std::vector<Stage>& stages = decoder.stages;
  ops::Outlet embedded;
  Tensor x = embedded.detach(decoder.embed(pass));
  const auto input_trains = [&](size_t i) { return i > 0 || embedded.needs_gradient(); };

  std::vector<StageRun> runs;
  std::vector<Tensor> kept_inputs(stages.size());
  for (size_t i = 0; i < stages.size(); ++i) {
    StageRun& run = runs.emplace_back(stages[i], pass);
    if (stages[i].block < recomputed_blocks) kept_inputs[i] = x;
    x = kept_inputs[i].defined() ? forward_without_graph(stages[i], pass, group, x)
                                 : forward(run, group, x, input_trains(i));
  }

  Tensor loss = train_head(decoder, pass, x);
  Tensor d_x = std::move(x);
  for (size_t i = stages.size(); i-- > 0;) {
    if (kept_inputs[i].defined()) forward(runs[i], group, std::exchange(kept_inputs[i], {}), input_trains(i));
    d_x = backward(runs[i], group, std::move(d_x));
  }
  embedded.backward(std::move(d_x));
  return loss;
}

Tensor Schedule::summed_loss(const Batch& batch) const {
  const at::NoGradGuard no_grad;
  const Pass pass = decoder.begin(backend, batch);
  std::vector<Tensor> losses;
  for (const Tensor& rows : last_output(*this, pass).split(decoder.loss_chunk()))
    losses.push_back(decoder.summed_loss(pass, rows, std::ssize(losses) * decoder.loss_chunk()).view(1));
  return at::cat(losses).sum();
}

Tensor Schedule::logits(const Batch& batch) const {
  const at::NoGradGuard no_grad;
  const Pass pass = decoder.begin(backend, batch);
  return decoder.logits(pass, last_output(*this, pass));
}

void Schedule::route(const Batch& batch) const {
  const at::NoGradGuard no_grad;
  last_output(*this, decoder.begin(backend, batch));
}

}  // namespace graft::model
