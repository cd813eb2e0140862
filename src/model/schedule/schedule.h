// Runs a decoder's stages, for training, evaluation and serving alike.
//
// Each stage has autograd graphs of its own. So a schedule is free to choose when a stage runs forward, when it is
// recomputed, when it runs backward, and what is computed while an all-reduce is in flight.
#pragma once

#include "model/layers/decoder.h"

namespace graft::model {

// Domino's ways to keep computing during a tensor-parallel all-reduce. With either, a stage's weight gradients wait
// until the all-reduce of its input's gradient has started.
struct Overlap {
  bool batches = false;  // Two batches alternate, so that one computes while the other's all-reduce is in flight.
  bool weights = false;  // A stage's last product is split by output, and each piece is all-reduced during the next.
};

// A batch's loss, as a differentiable scalar, from the log-probabilities of its labels: f32 [outputs].
// An empty function stands for minus their sum, the cross-entropy. Its gradient is known in advance, so it takes one
// pass through the head, where any other loss takes two.
using BatchLoss = std::function<Tensor(const Batch& batch, const Tensor& log_probabilities)>;

struct Schedule {
  using BlockDone = std::function<void(int64_t block)>;

  const Decoder& decoder;
  const ops::Backend& backend;
  const parallel::Group& group;  // The ranks that each hold a shard.
  // This many blocks at the start keep only their stages' inputs, and are recomputed just before their backward pass.
  int64_t recomputed_blocks = 0;
  Overlap overlap;

  // Adds `loss_scale` times the gradient of the batches' summed loss to the parameters' gradients, and returns that
  // loss. The batches alternate, stage by stage. `block_done` is called for each block, from the last to the first,
  // once its gradients are complete.
  Tensor train(std::span<const Batch> batches, const BatchLoss& loss = {}, double loss_scale = 1,
               const BlockDone& block_done = {}) const;

  // The rest compute no gradients.
  Tensor log_probabilities(const Batch& batch) const;    // Of the labels: f32 [outputs].
  std::vector<Tensor> logits(const Batch& batch) const;  // See Decoder::logits.
  void route(const Batch& batch) const;                  // This only adds to the sums in batch.routing.
};

}  // namespace graft::model
