// Runs a decoder's stages. Each stage has graphs of its own, so a schedule is free to choose when a stage goes forward,
// goes forward again, and goes backward, and what happens while a sum over ranks is under way.
#pragma once

#include "model/decoder.h"

namespace graft::model {

// Domino's ways to keep computing during a tensor-parallel sum. With either, a stage's weight gradients wait until the
// sum of its input's gradient has started.
struct Overlap {
  bool batches = false;  // Two batches take turns, so that one computes while the other's sum travels.
  bool weights = false;  // A stage's last product is cut by output, and each piece travels during the next.
};

struct Schedule {
  using BlockDone = std::function<void(int64_t block)>;

  const Decoder& decoder;
  const ops::Backend& backend;
  const parallel::Group& group;  // The ranks that each hold a shard.
  // The first few blocks keep only their stages' inputs, and go forward again just before they go backward.
  int64_t recomputed_blocks = 0;
  Overlap overlap;

  // Adds `loss_scale` times the gradient of the batches' summed loss to the parameters' gradients, and returns that
  // loss. The batches take turns, stage by stage. `block_done` is told, from the last block down, whose are complete.
  Tensor train(std::span<const Batch> batches, double loss_scale = 1, const BlockDone& block_done = {}) const;
  Tensor summed_loss(const Batch& batch) const;
  Tensor logits(const Batch& batch) const;  // [outputs, vocabulary]
  void route(const Batch& batch) const;     // Only adds to the sums in batch.routing.
};

}  // namespace graft::model
