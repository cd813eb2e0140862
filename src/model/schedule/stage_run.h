// One stage on one batch, in the four steps between which a schedule can do other work.
#pragma once

#include "model/schedule/schedule.h"
#include "ops/autograd.h"

namespace graft::model {

// The two kinds of rows that a batch's activations have on their way through a decoder.
struct BatchPasses {
  BatchPasses(const Schedule& schedule, const Batch& batch)
      : tokens(schedule.decoder.config, schedule.backend, schedule.group, batch), outputs(tokens.over_outputs()) {}

  Pass tokens, outputs;
};

// The last stage returns only the batch's outputs. If its mixer works on each token alone, it drops the other tokens
// before it starts, unless load balancing has to count them.
bool computes_only_outputs(const Decoder& decoder, size_t stage, const Batch& batch);

// Each direction starts with the work that leads to an all-reduce, and finishes with the work that needs its result.
// The tensors that go in and out are outside any autograd graph.
class StageRun {
 public:
  StageRun(const Schedule& schedule, size_t index, const BatchPasses& passes);
  StageRun(const StageRun&) = delete;
  StageRun& operator=(const StageRun&) = delete;

  void start_forward(const ops::Stream& stream, bool x_needs_gradient);
  // With `feeds_next`, the result may also hold the next stage's norm of it.
  ops::Stream finish_forward(bool feeds_next);
  void start_backward(Tensor d_output);
  Tensor finish_backward();  // Returns the gradient of the stage's input.

 private:
  using Task = std::function<void()>;

  Tensor own_rows(const Tensor& x) const { return only_outputs_ ? x.index_select(0, pass_.batch.outputs) : x; }

  const Decoder& decoder_;
  size_t index_;
  bool only_outputs_;
  const Pass& pass_;
  StageOverlap overlap_;
  std::vector<Task> waits_, postponed_;
  ops::Inlet input_, branch_;
  ops::Outlet entered_, output_;
  Tensor residual_, sum_, d_entered_;
};

}  // namespace graft::model
