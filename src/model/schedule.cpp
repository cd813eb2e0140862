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

Tensor infer(const Schedule& schedule, const Batch& batch, Tensor (Decoder::*head)(const Pass&, const Tensor&) const) {
  const at::NoGradGuard no_grad;
  const Pass pass = schedule.decoder.begin(schedule.backend, batch);
  Tensor x = schedule.decoder.embed(pass);
  for (const Stage& stage : schedule.decoder.stages) x = forward_without_graph(stage, pass, schedule.group, x);
  return (schedule.decoder.*head)(pass, x);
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

  ops::Inlet last;
  Tensor loss = decoder.summed_loss(pass, last.attach(std::exchange(x, {}), backend));
  loss.backward();
  loss = data_of(loss);

  Tensor d_x = last.take_gradient();
  for (size_t i = stages.size(); i-- > 0;) {
    if (kept_inputs[i].defined()) forward(runs[i], group, std::exchange(kept_inputs[i], {}), input_trains(i));
    d_x = backward(runs[i], group, std::move(d_x));
  }
  embedded.backward(std::move(d_x));
  return loss;
}

Tensor Schedule::summed_loss(const Batch& batch) const { return infer(*this, batch, &Decoder::summed_loss); }

Tensor Schedule::logits(const Batch& batch) const { return infer(*this, batch, &Decoder::logits); }

}  // namespace graft::model
