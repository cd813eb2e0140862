// Plain descriptions of the recurrent operations, which the operations and every device's kernels share.
#pragma once

#include <cstdint>

namespace graft::kernels {

// The longest causal convolution that the kernels take.
inline constexpr int64_t kMostTaps = 16;
// Each head of the delta rule's queries and keys is divided by sqrt(its sum of squares + this).
inline constexpr double kHeadLengthEpsilon = 1e-6;

// The heads of the gated delta rule. Value head j uses the queries and keys of key head j / (value / key). In Mamba-2,
// x is the values, B the keys and C the queries; its key heads are called groups, and its key size the state size.
struct RecurrentHeads {
  int64_t key = 0;
  int64_t value = 0;
  int64_t key_size = 0;
  int64_t value_size = 0;

  int64_t key_width() const { return key * key_size; }
  int64_t value_width() const { return value * value_size; }
  int64_t packed_width() const { return 2 * key_width() + value_width(); }  // Q, K and V, or x, B and C.
  RecurrentHeads shard(int64_t ranks) const { return {key / ranks, value / ranks, key_size, value_size}; }
  int64_t state_size() const { return value * key_size * value_size; }
};

}  // namespace graft::kernels
