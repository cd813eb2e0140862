// Runs a decoder's stages. Each stage has graphs of its own, so a schedule is free to choose when a stage goes forward,
// goes forward again, and goes backward, and what happens while a sum over ranks is under way.
#pragma once

#include "model/decoder.h"
#include "parallel/group.h"

namespace graft::model {

// The stages one after another, each waiting for its sums.
struct Schedule {
  const Decoder& decoder;
  const ops::Backend& backend;
  const parallel::Group& group;
  // The first few blocks keep only their stages' inputs, and go forward again just before they go backward.
  int64_t recomputed_blocks = 0;

  // Adds the gradient of the batch's summed loss to the parameters' gradients, and returns that loss.
  Tensor train(const Batch& batch) const;
  Tensor summed_loss(const Batch& batch) const;
  Tensor logits(const Batch& batch) const;  // [outputs, vocabulary]
  void route(const Batch& batch) const;     // Only adds to the sums in batch.routing.
};

}  // namespace graft::model
