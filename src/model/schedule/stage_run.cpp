#include "model/schedule/stage_run.h"

namespace graft::model {
namespace {

// With four pieces, three quarters of the product hide an all-reduce, and a piece is still wide enough for the kernels.
constexpr int64_t kWeightPieces = 4;

// Each task is destroyed as soon as it has run, which frees the tensors that it holds.
void run_all(std::vector<std::function<void()>>& tasks) {
  for (auto& task : std::exchange(tasks, {})) std::exchange(task, {})();
}

}  // namespace

bool computes_only_outputs(const Decoder& decoder, size_t stage, const Batch& batch) {
  return stage + 1 == decoder.stages.size() && batch.routing == nullptr &&
         !decoder.stages[stage].mixer->traits().mixes_tokens;
}

StageRun::StageRun(const Schedule& schedule, size_t index, const BatchPasses& passes)
    : decoder_(schedule.decoder),
      index_(index),
      only_outputs_(computes_only_outputs(decoder_, index, passes.tokens.batch)),
      pass_(only_outputs_ ? passes.outputs : passes.tokens) {
  if (schedule.overlap.batches || schedule.overlap.weights)
    overlap_.in.postpone = overlap_.out.postpone = [this](Task task) { postponed_.push_back(std::move(task)); };
  if (!schedule.overlap.weights) return;
  overlap_.out.pieces = kWeightPieces;
  overlap_.out.on_piece = [this](const Tensor& piece, const Tensor& columns) {
    waits_.push_back(pass_.group.start_all_reduce(piece));
    waits_.emplace_back([piece, columns] { columns.copy_(piece); });
  };
}

void StageRun::start_forward(const ops::Stream& stream, bool x_needs_gradient) {
  const Stage& stage = decoder_.stages[index_];
  const Tensor input = x_needs_gradient ? input_.attach(stream.x, pass_.backend) : stream.x;
  ops::Residual residual{stream.normed};
  if (x_needs_gradient && !only_outputs_) residual.take_gradient = [this] { return input_.take_gradient(); };
  ops::Activation entered = stage.enter(pass_, own_rows(input), residual);
  entered.value = entered_.detach(entered.value);
  if (entered_.needs_gradient()) entered.value = branch_.attach(entered.value, pass_.backend);
  residual_ = own_rows(input);  // The norm and the residual run backward apart, so they can't share a graph node.
  const Tensor cache = pass_.is_decoding() ? pass_.batch.cache[index_] : Tensor();
  const Tensor states = pass_.is_decoding() ? pass_.batch.states[index_] : Tensor();
  sum_ = stage.mixer->partial({pass_, stage.name, cache, states, overlap_}, entered);
  // If the product was computed in pieces, their all-reduces have started already.
  if (waits_.empty()) waits_.push_back(pass_.group.start_all_reduce(data_of(sum_)));
}

ops::Stream StageRun::finish_forward(bool feeds_next) {
  run_all(waits_);
  const bool is_last = index_ + 1 == decoder_.stages.size();
  const NormLayer* next_norm = nullptr;
  if (feeds_next && !is_last && !computes_only_outputs(decoder_, index_ + 1, pass_.batch)) {
    if (const std::optional<NormLayer>& norm = decoder_.stages[index_ + 1].norm) next_norm = &*norm;
  }
  auto [x, normed] =
      decoder_.stages[index_].finish(pass_, std::exchange(residual_, {}), std::exchange(sum_, {}), next_norm);
  if (is_last && !only_outputs_) x = x.index_select(0, pass_.batch.outputs);
  return {output_.detach(x), normed};
}

void StageRun::start_backward(Tensor d_output) {
  output_.backward(std::move(d_output));
  // The branch's input has no gradient if nothing before it trains.
  if (const Tensor partial = branch_.take_gradient(); partial.defined()) {
    d_entered_ = partial.contiguous();
    waits_.push_back(pass_.group.start_all_reduce(d_entered_));
  }
  run_all(postponed_);
}

Tensor StageRun::finish_backward() {
  run_all(waits_);
  entered_.backward(std::exchange(d_entered_, {}));
  return input_.take_gradient();
}

}  // namespace graft::model
