// Plain descriptions that the operations and every device's kernels share.
#pragma once

#include <array>
#include <cstdint>

namespace graft::kernels {

// NF4 has one scale for each block of this many values, and each 4-bit code stands for one of kNf4Codes.
inline constexpr int64_t kNf4Block = 64;
inline constexpr std::array<float, 16> kNf4Codes = {-1.0F,
                                                    -0.6961928009986877F,
                                                    -0.5250730514526367F,
                                                    -0.39491748809814453F,
                                                    -0.28444138169288635F,
                                                    -0.18477343022823334F,
                                                    -0.09105003625154495F,
                                                    0.0F,
                                                    0.07958029955625534F,
                                                    0.16093020141124725F,
                                                    0.24611230194568634F,
                                                    0.33791524171829224F,
                                                    0.44070982933044434F,
                                                    0.5626170039176941F,
                                                    0.7229568362236023F,
                                                    1.0F};

// Consecutive tokens of one sequence. Each attends to the earlier keys, then to the segment's own keys up to itself.
// The earlier keys are a prefix that several sequences share, or what the KV cache holds of this one.
struct Segment {
  int64_t begin = 0;
  int64_t length = 0;
  int64_t earlier_begin = 0;
  int64_t earlier_length = 0;
};

// The numbers of query heads and of key-value heads, and the size of one head.
struct Heads {
  int64_t query = 0;
  int64_t key_value = 0;
  int64_t size = 0;

  int64_t query_width() const { return query * size; }
  int64_t key_width() const { return key_value * size; }
  int64_t packed_width() const { return query_width() + 2 * key_width(); }  // Q, K and V side by side.
};

enum class NormKind { kRms, kLayer };

enum class Nonlinearity {
  kSilu,
  kGeluTanh,
  kReluSquared,
  // This is gpt-oss's, and is always gated. Its gate and up values alternate. With g = min(gate, limit) and
  // u = clamp(up, ±limit), it gives (u + 1) g sigmoid(sharpness * g).
  kClampedSwiglu
};
inline constexpr float kSwigluLimit = 7;
inline constexpr float kSwigluSharpness = 1.702F;

// One step of PyTorch's AdamW.
struct AdamWStep {
  double lr = 0;
  double weight_decay = 0;
  int64_t step = 1;  // Counts from 1, for the bias corrections.
  // Multiplies the gradients first. It combines the division by the number of trained tokens with clipping.
  double gradient_scale = 1;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace graft::kernels
