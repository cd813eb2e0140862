// The output head and its loss in one pass, which never holds all the logits.
#pragma once

#include <functional>
#include <span>

#include "kernels/cpu/matmul.h"

namespace graft::kernels::cpu {

// No product takes more logits of a token than this as its left operand, of which it makes a rounded copy.
inline constexpr int64_t kSliceOfVocabulary = 3 * kSliceDepth;

struct HeadLoss {
  ConstMatrix x;          // [tokens, hidden]
  Stored weight;          // [vocabulary, hidden]
  const int64_t* labels;  // [tokens]
  Arithmetic forward = Arithmetic::kFp32;
  Arithmetic backward = Arithmetic::kFp32;  // Of d_x.
  Arithmetic of_weight_gradient = Arithmetic::kFp32;
  Prepared prepared_backward;
  float cap = 0;  // The logits' soft cap, or 0.
  // Where `weight` is one rank's part of the vocabulary, replaces values with the ranks' largest or with their sum.
  // Labels may then lie outside it, and d_x is this rank's term.
  std::function<void(std::span<float> values, bool largest)> combine;
};

// losses[t] = -log softmax(x[t] Wᵀ)[labels[t]]. Also writes the gradients of their sum, unless a matrix's data is null.
void head_loss(const Context& context, const HeadLoss& head, float* losses, Matrix d_x, Matrix d_weight);

}  // namespace graft::kernels::cpu
