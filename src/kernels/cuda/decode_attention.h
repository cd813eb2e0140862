// Attention for single queries over a paged KV cache, as in flash decoding. A query's keys are split among blocks, so
// that a few long requests still fill the GPU, and a second kernel merges the splits. The splits depend only on the
// query, so its result doesn't depend on the rest of the batch.
#pragma once

#include <cfloat>

#include "kernels/cuda/cross_entropy.h"
#include "kernels/serving.h"

namespace graft::kernels::cuda::GRAFT_GRID {

using Queries = std::array<Query, DecodeAttention::kQueriesAtOnce>;

inline constexpr int kHeadsAtOnce = 4;  // This many query heads share each read of a key. Eight would spill.

// Divides the keys that a query sees, from key `first` on, into `count` splits of `each` keys.
struct Splits {
  static constexpr int kFewestKeys = 128;

  constexpr Splits(const Query& query, int window)
      : first(window > 0 && query.keys > window ? query.keys - window : 0),
        each(std::max(int{kFewestKeys}, static_cast<int>(ceil_div(query.keys - first, DecodeAttention::kMostSplits)))),
        count((query.keys - first + each - 1) / each) {}

  int first, each, count;
};

// Returns a split's result in the workspace: the head's output values, followed by the split's log-sum-exp.
GRAFT_DEVICE float* split_result(const DecodeAttention& work, int query, int64_t head, int split) {
  return work.workspace +
         ((query * work.heads.query + head) * DecodeAttention::kMostSplits + split) * (work.heads.size + 1);
}

// Computes one split. The block is divided into teams of `team_size` lanes, which take the keys in turn. Each lane
// holds one pack of the head, and each team keeps its own online softmax; these are merged at the end. The grid's x is
// [split, key head, group of query heads], and its y is the query.
template <class T, int N>
struct DecodeSplitKernel {
  static constexpr int kThreads = 128;

  struct Shared {
    float sums[kHeadsAtOnce][kThreads * kPack];  // Indexed by head, then by team and column.
    float peaks[kHeadsAtOnce][kThreads];         // Indexed by head, then by team.
    float weights[kHeadsAtOnce][kThreads];
  };

  struct Softmax {
    float peak = -FLT_MAX;
    float weight = 0;
    Floats<kPack> sum{};

    GRAFT_DEVICE void add(float score, const Floats<kPack>& value) {
      const float higher = fmaxf(peak, score);
      const float old_factor = quick_exp(peak - higher);
      const float factor = quick_exp(score - higher);
      peak = higher;
      weight = weight * old_factor + factor;
      for (int i = 0; i < kPack; ++i) sum[i] = sum[i] * old_factor + factor * value[i];
    }
  };

  static GRAFT_DEVICE void run(const Thread& thread, Shared& shared, const DecodeAttention& work,
                               const Queries& queries, int team_size) {
    const int size = static_cast<int>(work.heads.size);
    const int key_heads = static_cast<int>(work.heads.key_value);
    const int group_size = static_cast<int>(work.heads.query) / key_heads;
    const int groups = (group_size + kHeadsAtOnce - 1) / kHeadsAtOnce;
    const int block = static_cast<int>(thread.block_x);
    const int split = block / groups / key_heads;
    const int key_head = block / groups % key_heads;
    const int first_head = key_head * group_size + block % groups * kHeadsAtOnce;
    const int heads = std::min(int{kHeadsAtOnce}, (key_head + 1) * group_size - first_head);
    const Query query = queries[thread.block_y];
    const Splits splits(query, work.window);
    if (split >= splits.count) return;
    const int begin = splits.first + split * splits.each;
    const int end = std::min(begin + splits.each, query.keys);
    const int teams = kThreads / team_size;
    const int team = thread.index / team_size;
    const int column = thread.index % team_size * kPack;

    const int64_t own_row = query.token * (work.heads.query + 2 * key_heads) * size;
    Floats<kPack> q[kHeadsAtOnce];
    for (int h = 0; h < kHeadsAtOnce; ++h)
      q[h] = widened(
          padded_pack_at<T, N>(work.qkv, own_row + (first_head + h) * size + column, h < heads ? size - column : 0));

    Pack<T, kPack> next_key, next_value;
    const auto fetch = [&](int key) {
      const int64_t page = key < end ? work.table[query.first_page + key / int{kPageTokens}] : 0;
      const int64_t offset = ((page * kPageTokens + key % int{kPageTokens}) * 2 * key_heads + key_head) * size + column;
      const int available = key < end ? size - column : 0;
      next_key = padded_pack_at<T, N>(work.cache, offset, available);
      next_value = padded_pack_at<T, N>(work.cache, offset + key_heads * size, available);
    };
    Softmax softmax[kHeadsAtOnce];
    fetch(begin + team);
    GRAFT_UNROLL(1)
    // All teams make the same number of iterations, because a shuffle needs the whole warp.
    for (int first = begin; first < end; first += teams) {
      const Floats<kPack> key = widened(next_key);
      const Floats<kPack> value = widened(next_value);
      fetch(first + teams + team);
      GRAFT_UNROLL(kHeadsAtOnce)
      for (int h = 0; h < kHeadsAtOnce; ++h) {
        if (h >= heads) continue;
        float score = 0;
        for (int i = 0; i < kPack; ++i) score += q[h][i] * key[i];
        score = across_lanes(thread, team_size, score, Plus()) * work.scale;
        if (first + team < end) softmax[h].add(soft_capped<1>({{score}}, work.cap)[0], value);
      }
    }

    for (int h = 0; h < kHeadsAtOnce; ++h) {
      for (int i = 0; i < kPack; ++i) shared.sums[h][thread.index * kPack + i] = softmax[h].sum[i];
      if (column != 0) continue;
      shared.peaks[h][team] = softmax[h].peak;
      shared.weights[h][team] = softmax[h].weight;
    }
    thread.barrier();
    for (int index = thread.index; index < heads * size; index += kThreads) {
      const int h = index / size;
      merge_teams(shared, h, index % size, teams, size, split_result(work, thread.block_y, first_head + h, split));
    }
  }

  static GRAFT_DEVICE void merge_teams(const Shared& shared, int h, int column, int teams, int size, float* result) {
    float peak = -FLT_MAX;
    GRAFT_UNROLL(1)
    for (int team = 0; team < teams; ++team) peak = fmaxf(peak, shared.peaks[h][team]);
    const int stride = kThreads * kPack / teams;
    float sum = 0;
    float weight = 0;
    GRAFT_UNROLL(1)
    for (int team = 0; team < teams; ++team) {
      const float factor = quick_exp(shared.peaks[h][team] - peak);
      sum += factor * shared.sums[h][team * stride + column];
      weight += factor * shared.weights[h][team];
    }
    result[column] = sum / weight;
    if (column == 0) result[size] = peak + logf(weight);
  }
};

// Merges the splits, with a thread for each value of the output. The grid's x covers the heads, and its y is the query.
template <class T, int>
struct DecodeMergeKernel : Kernel {
  static GRAFT_DEVICE void run(const Thread& thread, Shared&, const DecodeAttention& work, const Queries& queries) {
    const int size = static_cast<int>(work.heads.size);
    const Cell head = cell_of<1>(thread, size);
    if (head.row >= work.heads.query) return;
    const Query query = queries[thread.block_y];
    const int splits = Splits(query, work.window).count;
    float peak = -FLT_MAX;
    float sum = 0;
    float weight = 0;
    GRAFT_UNROLL(1)
    for (int split = 0; split < splits; ++split) {
      const float* result = split_result(work, thread.block_y, head.row, split);
      const float higher = fmaxf(peak, result[size]);
      const float old_factor = quick_exp(peak - higher);
      const float factor = quick_exp(result[size] - higher);
      peak = higher;
      sum = sum * old_factor + factor * result[head.column];
      weight = weight * old_factor + factor;
    }
    store<T, 1>(work.out, query.token * work.heads.query * size + head.offset, {{sum / weight}});
  }
};

inline void decode_attention(Stream stream, const DecodeAttention& work, std::span<const Query> all) {
  const Heads& heads = work.heads;
  const int pack = pack_size({heads.size}, {work.qkv, work.cache});
  const int team_size = threads_for(ceil_div(heads.size, kPack), kWarp);
  const int64_t groups = heads.key_value * ceil_div(heads.query / heads.key_value, kHeadsAtOnce);
  for (size_t first = 0; first < all.size(); first += DecodeAttention::kQueriesAtOnce) {
    Queries queries;
    const auto count = static_cast<int64_t>(std::min(queries.size(), all.size() - first));
    int splits = 0;
    for (int64_t i = 0; i < count; ++i) {
      queries[i] = all[first + i];
      splits = std::max(splits, Splits(queries[i], work.window).count);
    }
    launch_as<DecodeSplitKernel>(work.type, pack, stream, {splits * groups, count}, work, queries, team_size);
    launch_as<DecodeMergeKernel>(work.type, 1, stream, {grid_of_cells(heads.query_width(), 1).x, count}, work, queries);
  }
}

}  // namespace graft::kernels::cuda::GRAFT_GRID
