#include "model/schedule.h"

#include <c10/core/AutogradState.h>

#include <deque>

#include "ops/autograd.h"

namespace graft::model {
namespace {

// Three quarters of the product then hide a sum, and a piece is still wide enough for the kernels.
constexpr int64_t kWeightPieces = 4;

using Task = std::function<void()>;

void run_all(std::vector<Task>& tasks) {
  for (Task& task : std::exchange(tasks, {})) std::exchange(task, {})();
}

// One stage on one batch. Each direction starts with the work that leads to a sum over ranks, and finishes with the
// work that needs it. All that goes in and out is plain data.
class StageRun {
 public:
  StageRun(const Stage& stage, const Pass& pass, Overlap overlap) : stage_(stage), pass_(pass) {
    if (overlap.batches || overlap.weights)
      overlap_.in.postpone = overlap_.out.postpone = [this](Task task) { postponed_.push_back(std::move(task)); };
    if (!overlap.weights) return;
    overlap_.out.pieces = kWeightPieces;
    overlap_.out.on_piece = [this](const Tensor& piece, const Tensor& columns) {
      waits_.push_back(pass_.group.start_all_reduce(piece));
      waits_.emplace_back([piece, columns] { columns.copy_(piece); });
    };
  }
  StageRun(const StageRun&) = delete;
  StageRun& operator=(const StageRun&) = delete;

  void start_forward(const ops::Stream& stream, bool x_needs_gradient) {
    const Tensor input = x_needs_gradient ? input_.attach(stream.x, pass_.backend) : stream.x;
    ops::Residual residual{stream.normed};
    if (x_needs_gradient && !stage_.is_last(pass_)) residual.take_gradient = [this] { return input_.take_gradient(); };
    ops::Activation entered = stage_.enter(pass_, stage_.select(pass_, input), residual);
    entered.value = entered_.detach(entered.value);
    if (entered_.needs_gradient()) entered.value = branch_.attach(entered.value, pass_.backend);
    residual_ = stage_.select(pass_, input);
    sum_ = stage_.partial(pass_, entered, overlap_);
    if (waits_.empty()) waits_.push_back(pass_.group.start_all_reduce(data_of(sum_)));
  }

  ops::Stream finish_forward(const Stage* next) {
    run_all(waits_);
    const auto [x, normed] = stage_.finish(pass_, std::exchange(residual_, {}), std::exchange(sum_, {}), next);
    return {output_.detach(x), normed};
  }

  void start_backward(Tensor d_output) {
    output_.backward(std::move(d_output));
    if (const Tensor partial = branch_.take_gradient();
        partial.defined()) {  // Not if nothing before the branch trains.
      d_entered_ = partial.contiguous();
      waits_.push_back(pass_.group.start_all_reduce(d_entered_));
    }
    run_all(postponed_);
  }

  Tensor finish_backward() {
    run_all(waits_);
    entered_.backward(std::exchange(d_entered_, {}));
    return input_.take_gradient();
  }

 private:
  const Stage& stage_;
  const Pass& pass_;
  StageOverlap overlap_;
  std::vector<Task> waits_, postponed_;
  ops::Inlet input_, branch_;
  ops::Outlet entered_, output_;
  Tensor residual_, sum_, d_entered_;
};

// One batch's way through the stages and back. A move finishes the stage before and starts the next, so it always
// leaves a sum under way. Alone, that is plain tensor parallelism; two lanes that move in turn are Domino's.
class Lane {
 public:
  Lane(const Schedule& schedule, const Batch& batch, double loss_scale)
      : schedule_(schedule),
        pass_(schedule.decoder.begin(schedule.backend, schedule.group, batch)),
        loss_scale_(loss_scale),
        kept_inputs_(schedule.decoder.stages.size()),
        x_(embedded_.detach(schedule.decoder.embed(pass_))) {
    for (const Stage& stage : schedule.decoder.stages) runs_.emplace_back(stage, pass_, schedule.overlap);
  }

  void forward(size_t i) {
    const ops::Stream stream = i == 0 ? ops::Stream{std::exchange(x_, {})} : output_of(i - 1);
    if (is_recomputed(i)) kept_inputs_[i] = stream.x;
    const at::AutoGradMode graph(!is_recomputed(i));
    runs_[i].start_forward(stream, input_trains(i));
  }

  // Returns the summed loss, and leaves the gradient of the last stage's output.
  Tensor turn_around() {
    const Decoder& decoder = schedule_.decoder;
    std::vector<Tensor> losses, gradients;
    for (const Tensor& rows : output_of(runs_.size() - 1).x.split(decoder.loss_chunk())) {
      ops::Inlet inlet;
      const Tensor loss =
          decoder.summed_loss(pass_, inlet.attach(rows, pass_.backend), std::ssize(losses) * decoder.loss_chunk());
      (loss * loss_scale_).backward();
      losses.push_back(data_of(loss).view(1));
      gradients.push_back(inlet.take_gradient());
    }
    x_ = gradients.size() == 1 ? gradients[0] : at::cat(gradients);
    return at::cat(losses).sum();
  }

  void recompute(size_t i) {
    if (is_recomputed(i)) runs_[i].start_forward({std::exchange(kept_inputs_[i], {})}, input_trains(i));
  }

  void backward(size_t i) {
    Tensor d_output = i + 1 == runs_.size() ? std::exchange(x_, {}) : runs_[i + 1].finish_backward();
    if (is_recomputed(i)) runs_[i].finish_forward(nullptr);
    runs_[i].start_backward(std::move(d_output));
  }

  void finish() { embedded_.backward(runs_[0].finish_backward()); }

 private:
  bool is_recomputed(size_t i) const { return schedule_.decoder.stages[i].block < schedule_.recomputed_blocks; }
  bool input_trains(size_t i) const { return i > 0 || embedded_.needs_gradient(); }
  ops::Stream output_of(size_t i) {
    const at::AutoGradMode graph(!is_recomputed(i));
    return runs_[i].finish_forward(schedule_.decoder.stage_after(i));
  }

  const Schedule& schedule_;
  Pass pass_;
  double loss_scale_;
  std::deque<StageRun> runs_;
  std::vector<Tensor> kept_inputs_;
  ops::Outlet embedded_;
  Tensor x_;
};

Tensor last_output(const Schedule& schedule, const Pass& pass) {
  const Decoder& decoder = schedule.decoder;
  ops::Stream stream{decoder.embed(pass)};
  for (size_t i = 0; i < decoder.stages.size(); ++i) {
    StageRun run(decoder.stages[i], pass, schedule.overlap);
    run.start_forward(stream, false);
    stream = run.finish_forward(decoder.stage_after(i));
  }
  return stream.x;
}

}  // namespace

Tensor Schedule::train(std::span<const Batch> batches, double loss_scale, const BlockDone& block_done) const {
  const std::vector<Stage>& stages = decoder.stages;
  // Otherwise each of the many small backward passes would be handed to a GPU's own thread, and awaited.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  std::deque<Lane> lanes;
  for (const Batch& batch : batches) lanes.emplace_back(*this, batch, loss_scale);
  for (size_t i = 0; i < stages.size(); ++i) {
    for (Lane& lane : lanes) lane.forward(i);
  }
  std::vector<Tensor> losses(lanes.size());
  std::ranges::transform(lanes, losses.begin(), [](Lane& lane) { return lane.turn_around().view(1); });
  for (size_t i = stages.size(); i-- > 0;) {
    for (Lane& lane : lanes) lane.recompute(i);
    for (Lane& lane : lanes) lane.backward(i);
    if (block_done && i + 1 < stages.size() && stages[i + 1].block > stages[i].block) block_done(stages[i + 1].block);
  }
  for (Lane& lane : lanes) lane.finish();
  if (block_done) block_done(0);
  return at::cat(losses).sum();
}

Tensor Schedule::summed_loss(const Batch& batch) const {
  const at::NoGradGuard no_grad;
  const Pass pass = decoder.begin(backend, group, batch);
  std::vector<Tensor> losses;
  for (const Tensor& rows : last_output(*this, pass).split(decoder.loss_chunk()))
    losses.push_back(decoder.summed_loss(pass, rows, std::ssize(losses) * decoder.loss_chunk()).view(1));
  return at::cat(losses).sum();
}

Tensor Schedule::logits(const Batch& batch) const {
  const at::NoGradGuard no_grad;
  const Pass pass = decoder.begin(backend, group, batch);
  return decoder.logits(pass, last_output(*this, pass));
}

void Schedule::route(const Batch& batch) const {
  const at::NoGradGuard no_grad;
  last_output(*this, decoder.begin(backend, group, batch));
}

}  // namespace graft::model
