// Segment-causal grouped-query attention, block by block, so that memory is linear in the length.
#pragma once

#include <span>

#include "kernels/cpu/context.h"

namespace graft::kernels::cpu {

struct Attention {
  ConstMatrix q;  // [queries, heads.query_width()]
  ConstMatrix k;  // [keys, heads.key_width()]
  ConstMatrix v;
  Heads heads;
  std::span<const Segment> segments;
  float scale = 1;
  Dropout dropout;  // On the probabilities, by query, head and the key's position.
};

// `log_sums` is [queries, heads.query]: each softmax's log Σ e^score, which the backward pass needs.
void attention_forward(const Context& context, const Attention& attention, Matrix out, float* log_sums);

struct AttentionGradients {
  ConstMatrix out;
  Matrix q, k, v;  // Written.
};

void attention_backward(const Context& context, const Attention& attention, ConstMatrix out, const float* log_sums,
                        const AttentionGradients& gradients);

}  // namespace graft::kernels::cpu
