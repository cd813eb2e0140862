// Plain descriptions of a served batch, which the operations and every device's kernels share.
#pragma once

#include <cstdint>

namespace graft::kernels {

// The number of tokens in a page of the KV cache. Page p starts at the cache's row p * kPageTokens.
inline constexpr int64_t kPageTokens = 16;

struct Range {
  int64_t first = 0;
  int64_t count = 0;

  int64_t end() const { return first + count; }
};

// What one adapter does to one projection's result y. u is the low-rank intermediate:
//   u[shrunk] = x Aᵀ        y[expanded] += u[rank] Bᵀ        y[outputs] = y[outputs] * gain + bias
// The ranges are columns. `shrunk` differs from `rank`, and `expanded` from `outputs`, only when A or B is sharded by
// tensor parallelism. The matrices and vectors are offsets into the adapter's flat f32 values, or -1 if absent.
struct Patch {
  int64_t a = -1;  // [shrunk.count, x's width]
  int64_t b = -1;  // Bᵀ, multiplied by LoRA's scale: [rank.count, expanded.count]
  int64_t gain = -1;
  int64_t bias = -1;
  Range shrunk, rank, expanded, outputs;
};

}  // namespace graft::kernels
