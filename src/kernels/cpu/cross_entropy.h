// The output head and its cross-entropy loss, fused so that the logits of all tokens are never held at once.
#pragma once

#include <functional>
#include <span>

#include "kernels/cpu/matmul.h"

namespace graft::kernels::cpu {

// The most logits of one token that a product takes as its left operand. This bounds the operand's rounded copy.
inline constexpr int64_t kSliceOfVocabulary = 3 * kSliceDepth;

struct HeadLoss {
  ConstMatrix x;          // [tokens, hidden]
  Stored weight;          // [vocabulary, hidden]
  const int64_t* labels;  // [tokens]
  Arithmetic forward = Arithmetic::kFp32;
  Arithmetic backward = Arithmetic::kFp32;  // The arithmetic of the product for d_x.
  Arithmetic of_weight_gradient = Arithmetic::kFp32;
  Prepared prepared_backward;
  float cap = 0;  // The logits' soft cap, or 0.
  // Set when `weight` is one rank's shard of the vocabulary. It all-reduces `values` in place: by maximum if `largest`,
  // and otherwise by sum. Labels may then lie outside the shard, and d_x is only this rank's partial sum.
  std::function<void(std::span<float> values, bool largest)> combine;
  ConstMatrix weighted_x;  // If it has data, it stands for x in the product for d_weight, which weighs the tokens.
};

// losses[t] = -log softmax(x[t] Wᵀ)[labels[t]]. Also writes the gradients of the summed loss to d_x and d_weight,
// skipping either whose data is null.
void head_loss(const Context& context, const HeadLoss& head, float* losses, Matrix d_x, Matrix d_weight);

}  // namespace graft::kernels::cpu
