// Grouped-query attention that is causal within each segment. As in flash attention, it works block by block under an
// online softmax, so that memory is linear in the length.
#pragma once

#include <span>

#include "kernels/cpu/arithmetic.h"
#include "kernels/cpu/context.h"
#include "kernels/serving.h"

namespace graft::kernels::cpu {

// Segments are split so that each thread gets about this many runs of consecutive queries.
inline constexpr int64_t kAttentionRunsPerThread = 4;

// Keys and values side by side, [rows, 2 * heads.key_width()].
template <class T>
struct KeysValues {
  MatrixView<T> batch;
  MatrixView<T> earlier;  // Holds the segments' earlier keys. If its data is null, they are rows of `batch`.
};

struct Attention {
  ConstMatrix q;  // [queries, heads.query_width()]
  KeysValues<const float> kv;
  Heads heads;
  std::span<const Segment> segments;
  float scale = 1;
  Dropout dropout;     // Applied to the probabilities. The mask depends on the query, the head and the key's position.
  int64_t window = 0;  // How many keys a query sees, including its own. 0 means all.
  float cap = 0;       // The scores' soft cap, or 0.
  const int64_t* pages = nullptr;  // The page table, if the earlier keys are paged: see ops::Pages.
  // `of_scores` (fp32 or int16) is the arithmetic of the scores and their gradient, which are dot products over a head.
  // `of_sums` (fp32 or bf16) is that of the output and the other gradients, which are weighted sums over tokens.
  Arithmetic of_scores = Arithmetic::kFp32;
  Arithmetic of_sums = Arithmetic::kFp32;

  const float* sinks = nullptr;  // A logit for each query head, which joins its softmax but has no value. May be null.
  bool values_are_keys = false;  // The rows of `kv` then hold only the keys. There is no backward pass for this.

  // How many elements after a key its value lies.
  int64_t value_offset() const { return values_are_keys ? 0 : heads.key_width(); }
  // Returns the row that holds the segment's earlier key number `key`.
  int64_t earlier_row(const Segment& segment, int64_t key) const {
    if (pages == nullptr) return segment.earlier_begin + key;
    return pages[segment.earlier_begin + key / kPageTokens] * kPageTokens + key % kPageTokens;
  }
};

// Also writes `log_sums`, [queries, heads.query]: each softmax's log-sum-exp, which the backward pass needs.
void attention_forward(const Context& context, const Attention& attention, Matrix out, float* log_sums);

// Attention for segments of one token each. The token's own key and value must already be in the paged cache.
void decode_attention(const Context& context, const Attention& attention, Matrix out);

struct AttentionGradients {
  ConstMatrix out;  // The gradient of the output, which is read.
  Matrix q;         // The gradients of the queries, keys and values, which are written.
  KeysValues<float> kv;
};

void attention_backward(const Context& context, const Attention& attention, ConstMatrix out, const float* log_sums,
                        const AttentionGradients& gradients);

}  // namespace graft::kernels::cpu
