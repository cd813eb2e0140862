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

// A batch's loss. At most one of the functions is set, and with neither it is the summed cross-entropy.
struct BatchLoss {
  // The loss of consecutive outputs, from the one numbered `first`, and its gradient with respect to their logits.
  struct OfRows {
    Tensor loss, gradient;
  };
  using OfLogits = std::function<OfRows(int64_t first, const Tensor& logits)>;

  // Returns a differentiable scalar, from the log-probabilities of the batch's labels: f32 [outputs].
  std::function<Tensor(const Batch& batch, const Tensor& log_probabilities)> of_labels;
  // For a loss that is a sum over outputs and needs whole rows of logits. What it returns is called for a few rows at a
  // time, so that the batch's logits are never held at once.
  std::function<OfLogits(const Batch& batch)> of_logits;
};

// If the decoder is fully sharded, all the data-parallel ranks must make the same calls. A rank that has fewer batches
// than the others puts idle ones after its own.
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
  Tensor loss(const Batch& batch, const BatchLoss& loss) const;
  // Runs the stages now. The result computes the logits of any consecutive outputs, and keeps a copy of the batch.
  std::function<Tensor(ops::Range outputs)> deferred_logits(Batch batch) const;
  Tensor log_probabilities(const Batch& batch) const;    // Of the labels: f32 [outputs].
  std::vector<Tensor> logits(const Batch& batch) const;  // See Decoder::logits.
  void route(const Batch& batch) const;                  // This only adds to the sums in batch.routing.
};

}  // namespace graft::model
