// The output head and its loss in one pass, which never holds all the logits.
#pragma once

#include "kernels/cpu/stored.h"

namespace graft::kernels::cpu {

struct HeadLoss {
  ConstMatrix x;          // [tokens, hidden]
  Stored weight;          // [vocabulary, hidden]
  const int64_t* labels;  // [tokens]
  bool int16 = false;
  float cap = 0;  // The logits' soft cap, or 0.
};

// losses[t] = -log softmax(x[t] Wᵀ)[labels[t]]. Also writes the gradients of their sum, unless a matrix's data is null.
void head_loss(const Context& context, const HeadLoss& head, float* losses, Matrix d_x, Matrix d_weight);

}  // namespace graft::kernels::cpu
