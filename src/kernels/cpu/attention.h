// Segment-causal grouped-query attention, block by block, so that memory is linear in the length.
#pragma once

#include <span>

#include "kernels/cpu/arithmetic.h"
#include "kernels/cpu/context.h"
#include "kernels/serving.h"

namespace graft::kernels::cpu {

// Segments are cut so that each thread has about this many runs of queries.
inline constexpr int64_t kAttentionRunsPerThread = 4;

// Keys and values side by side, [rows, 2 * heads.key_width()].
template <class T>
struct KeysValues {
  MatrixView<T> batch;
  MatrixView<T> earlier;  // Where the segments' earlier keys are. If its data is null, they are in the batch.
};

struct Attention {
  ConstMatrix q;  // [queries, heads.query_width()]
  KeysValues<const float> kv;
  Heads heads;
  std::span<const Segment> segments;
  float scale = 1;
  Dropout dropout;                 // On the probabilities, by query, head and the key's position.
  int64_t window = 0;              // The keys that a query sees, its own included. 0 is all.
  float cap = 0;                   // The scores' soft cap, or 0.
  const int64_t* pages = nullptr;  // If the earlier keys are paged: see ops::Pages.
  // The scores, and their gradient, are dot products over a head's width: fp32 or int16. The output and the other
  // gradients are sums weighted by those: fp32 or bf16.
  Arithmetic of_scores = Arithmetic::kFp32;
  Arithmetic of_sums = Arithmetic::kFp32;

  int64_t earlier_row(const Segment& segment, int64_t key) const {
    if (pages == nullptr) return segment.earlier_begin + key;
    return pages[segment.earlier_begin + key / kPageTokens] * kPageTokens + key % kPageTokens;
  }
};

// `log_sums` is [queries, heads.query]: each softmax's log Σ e^score, which the backward pass needs.
void attention_forward(const Context& context, const Attention& attention, Matrix out, float* log_sums);

// For segments of one token, whose own key is in their pages too.
void decode_attention(const Context& context, const Attention& attention, Matrix out);

struct AttentionGradients {
  ConstMatrix out;
  Matrix q;  // This and the next are written.
  KeysValues<float> kv;
};

void attention_backward(const Context& context, const Attention& attention, ConstMatrix out, const float* log_sums,
                        const AttentionGradients& gradients);

}  // namespace graft::kernels::cpu
