// The CUDA kernels' arguments, and the table that launches them on a GPU or over an emulated grid. Matrices are
// contiguous and row-major. A `void*` points at values of the given Type, and all arithmetic is in f32. A launch only
// queues work: it neither allocates nor waits.
#pragma once

#include <span>

#include "kernels/types.h"

namespace graft::kernels::cuda {

enum class Type { kF32, kBF16, kF16 };

struct Stream {
  void* handle = nullptr;  // A cudaStream_t, or an Emulator.
  int device = 0;
};

struct Shape {
  Type type = Type::kF32;
  int64_t rows = 0;
  int width = 0;
};

// (x - mean) / deviation * gain + bias, for each row.
struct Norm {
  Shape shape;
  const void* x = nullptr;
  NormKind kind = NormKind::kRms;
  float epsilon = 0;
  const float* gain = nullptr;
  const float* bias = nullptr;  // May be null.
  // These normalise the heads of packed Q, K, V, which is viewed with a row for each head. `gain` is then the queries'
  // gain, and the value heads pass through unchanged.
  int query_heads = 1;
  int key_heads = 0;
  const float* key_gain = nullptr;
};

struct NormForward {
  Norm norm;
  void* y = nullptr;
  const void* addend = nullptr;  // If this is set, sum = x + addend is written, and y is its norm.
  void* sum = nullptr;
};

struct NormBackward {
  Norm norm;
  const void* d_y = nullptr;
  void* d_x = nullptr;
  const void* d_residual = nullptr;  // Added to d_x. May be null.
  float* moments = nullptr;          // [rows, 2]: receives each row's mean and 1 / deviation. May be null.
};

// y = x * scale + shift, column by column. Either may be null.
struct ScaleShift {
  Shape shape;
  const void* x = nullptr;
  const float* scale = nullptr;
  const float* shift = nullptr;
  void* y = nullptr;
};

// ColumnGradients computes the gradients of per-column scales and shifts. It writes one partial sum for each slice of
// kSliceRows rows, as f32 [slices, width], and the caller adds those up.
inline constexpr int kSliceRows = 16;
struct ColumnGradients {
  Shape shape;
  const void* d_y = nullptr;
  const void* x = nullptr;
  float* d_scale = nullptr;  // Σ d_y * x. Null if x is.
  float* d_shift = nullptr;  // Σ d_y. May be null.
  const float* scale = nullptr;
  void* d_x = nullptr;             // d_y * scale. Null if scale is.
  const float* moments = nullptr;  // From NormBackward. If this is set, x is normalised first.
  int norm_width = 0;
};

struct Rope {
  Shape shape;  // Packed Q, K, V, viewed with a row for each head.
  int heads = 0;
  int rotated_heads = 0;              // The query and key heads, which come first.
  const float* rope_table = nullptr;  // [tokens, 2 * half]: cosines, then sines.
  int half = 0;
  float direction = 1;  // -1 is the backward pass.
  const void* x = nullptr;
  void* y = nullptr;
};

// RMSNorm and then RoPE, on the query and key heads of packed Q, K, V. With `d_queries`, `result` is x's gradient.
struct RotateHeads {
  Norm norm;                          // If it has no gains, the heads are only rotated.
  const float* rope_table = nullptr;  // As for Rope.
  int half = 0;
  void* result = nullptr;
  const void *d_queries = nullptr, *d_keys = nullptr, *d_values = nullptr;  // Each is [tokens, its heads, size].
};

// to = scale * from, with zeros on either side.
struct PlaceFactor {
  const float* from = nullptr;  // [rows, columns]
  void* to = nullptr;           // [rows, width]
  int rows = 0, width = 0, first_column = 0, columns = 0;
  float scale = 1;
};

// y = f(x), or when gated f(left half) * right half. With d_y, `result` is d_x instead.
struct Activation {
  Shape shape;  // The shape of y.
  Nonlinearity function = Nonlinearity::kSilu;
  bool gated = false;
  const void* x = nullptr;
  void* result = nullptr;
  const void* d_y = nullptr;
};

// Dropout by the counter-based rule of base/random.h. The backward pass is the same kernel on the gradient.
struct Dropout {
  Shape shape;
  float probability = 0;
  uint32_t site = 0;
  uint32_t first_column = 0;
  const int64_t* keys = nullptr;
  const void* x = nullptr;
  void* y = nullptr;
};

// Some rows of logits. A label that is outside their columns belongs to another rank's shard of the vocabulary.
struct CrossEntropy {
  Shape shape;
  void* logits = nullptr;
  const int64_t* labels = nullptr;
  float cap = 0;
  float* log_sums = nullptr;  // Each row's log-sum-exp.
  float* chosen = nullptr;    // Each row's logit at its label, or 0 if another rank has the label.
  float gradient_scale = 1;
};

// bitsandbytes' layout: two codes a byte, the first in the high half, and a scale for each kNf4Block values.
struct Nf4 {
  Type type = Type::kF32;
  int64_t count = 0;
  void* values = nullptr;
  uint8_t* codes = nullptr;
  float* scales = nullptr;
  std::array<float, 16> code_values = kNf4Codes;  // Dequantising also accepts FP4's table.
};

// One AdamW step over the flat buffers that hold every trained tensor. It also zeroes the gradients.
struct AdamW {
  AdamWStep step;
  int64_t count = 0;
  float *weights = nullptr, *gradients = nullptr, *mean = nullptr, *variance = nullptr;
  // Multiplies step.gradient_scale, and may be null. If it isn't finite, the step is skipped.
  const float* gradient_scale = nullptr;
};

struct SumOfSquares {
  int64_t count = 0;
  const float* values = nullptr;
  int parts = 0;
  double* sums = nullptr;  // [parts]
};

// A token that attends to the first `keys` tokens of the pages from table[first_page] on.
struct Query {
  int token = 0;
  int first_page = 0;
  int keys = 0;
};

struct DecodeAttention {
  static constexpr int kLargestHead = 256;
  static constexpr int kQueriesAtOnce = 256;
  static constexpr int kMostSplits = 16;  // The most blocks among which one query's keys are split.

  static int64_t workspace_floats(const Heads& heads, int64_t queries) {
    return (queries < kQueriesAtOnce ? queries : kQueriesAtOnce) * heads.query * kMostSplits * (heads.size + 1);
  }

  Type type = Type::kF32;
  Heads heads;
  float scale = 1;
  float cap = 0;
  int window = 0;
  const void* qkv = nullptr;
  const void* cache = nullptr;  // [rows, 2 * key width]
  const int64_t* table = nullptr;
  float* workspace = nullptr;
  void* out = nullptr;  // [tokens, query width]
};

// A rectangle of a result. Those of one launch must not overlap.
struct Region {
  int first_row = 0, rows = 0, first_column = 0, columns = 0;
};

// u[region] = x[its rows] Aᵀ
struct Shrink {
  Region region;
  const float* a = nullptr;  // [region.columns, x's width]
};

// y[region] = (y[region] + u[its rows, the rank's columns] Bᵀ) * gain + bias. The last two may be null.
struct Expand {
  Region region;
  int first_rank = 0, rank = 0;
  const float* b = nullptr;  // Bᵀ: [rank, region.columns]
  const float* gain = nullptr;
  const float* bias = nullptr;
};

// The activations that Shrink and Expand jobs work on.
struct Adapted {
  Shape shape;
  void* wide = nullptr;  // The input x for Shrink, or the output y for Expand.
  float* u = nullptr;
  int u_width = 0;
};

// A launcher for each kernel. The spans are in host memory, and are passed as kernel parameters, so they need no copy
// to the device.
struct Kernels {
  void (*norm_forward)(Stream, const NormForward&);
  void (*norm_backward)(Stream, const NormBackward&);
  void (*scale_shift)(Stream, const ScaleShift&);
  void (*column_gradients)(Stream, const ColumnGradients&);
  void (*rope)(Stream, const Rope&);
  void (*rotate_heads)(Stream, const RotateHeads&);
  void (*place_factors)(Stream, Type, std::span<const PlaceFactor>);
  void (*activation)(Stream, const Activation&);
  void (*dropout)(Stream, const Dropout&);
  void (*log_sums)(Stream, const CrossEntropy&);
  void (*logit_gradients)(Stream, const CrossEntropy&);  // Overwrites the logits. It needs log_sums' results.
  void (*quantize)(Stream, const Nf4&);
  void (*dequantize)(Stream, const Nf4&);
  void (*adamw)(Stream, const AdamW&);
  void (*sum_of_squares)(Stream, const SumOfSquares&);
  void (*decode_attention)(Stream, const DecodeAttention&, std::span<const Query>);
  void (*shrink)(Stream, const Adapted&, std::span<const Shrink>);
  void (*expand)(Stream, const Adapted&, std::span<const Expand>);
};

Kernels gpu_kernels();       // Defined in graft_cuda_kernels.
Kernels emulated_kernels();  // Defined in graft_emulated_kernels.

}  // namespace graft::kernels::cuda
