// The RMSNorm of each query and key head followed by RoPE, in one pass over packed Q, K and V. A team of lanes takes
// each head, as in norm.h.
#pragma once

#include "kernels/cuda/elementwise.h"
#include "kernels/cuda/norm.h"

namespace graft::kernels::cuda::GRAFT_GRID {

template <class T, int N>
struct HeadRow : NormRow<N> {
  GRAFT_DEVICE HeadRow(const Thread& thread, OfWarps<float>& shared, const RotateHeads& work, int team)
      : NormRow<N>(thread, shared, work.norm, team), work(work) {
    const int heads = work.norm.query_heads + 2 * work.norm.key_heads;
    token = this->index / heads;
    head = static_cast<int>(this->index - token * heads);
    if (work.norm.gain == nullptr) return;
    const auto read = [&](int64_t offset) { return load<T, N>(work.norm.x, offset); };
    inverse_deviation = this->template moments<T>(work.norm.x, read).inverse_deviation;
  }

  // See rotated_pack. A value head passes unchanged.
  template <class Read>
  GRAFT_DEVICE Floats<N> rotated(int column, float direction, const Read& read) const {
    const int half = head < work.norm.query_heads + work.norm.key_heads ? work.half : 0;
    return rotated_pack<N>(work.rope_table, half, token, column, direction, read);
  }

  const RotateHeads& work;
  int64_t token;
  int head;
  float inverse_deviation = 1;
};

template <class T, int N>
struct RotateHeadsKernel : Kernel {
  using Shared = OfWarps<float>;

  static GRAFT_DEVICE void run(const Thread& thread, Shared& shared, const RotateHeads& work, int team) {
    const HeadRow<T, N> row(thread, shared, work, team);
    const auto normed = [&](int column) {
      Floats<N> x = load<T, N>(work.norm.x, row.begin + column);
      if (row.gain == nullptr) return x;
      const Floats<N> gain = load<float, N>(row.gain, column);
      for (int i = 0; i < N; ++i) x[i] *= row.inverse_deviation * gain[i];
      return x;
    };
    row.for_columns([&](int column) { store<T>(work.result, row.begin + column, row.rotated(column, 1, normed)); });
  }
};

// The gradient is rotated back, and then follows NormBackwardKernel's formula.
template <class T, int N>
struct RotateHeadsBackwardKernel : Kernel {
  using Shared = OfWarps<float>;

  static GRAFT_DEVICE void run(const Thread& thread, Shared& shared, const RotateHeads& work, int team) {
    const Norm& norm = work.norm;
    const HeadRow<T, N> row(thread, shared, work, team);
    const int key = row.head - norm.query_heads;  // It counts on through the values.
    const void* d_heads = key < 0 ? work.d_queries : key < norm.key_heads ? work.d_keys : work.d_values;
    const int64_t own =
        key < 0 ? row.token * norm.query_heads + row.head : row.token * norm.key_heads + key % norm.key_heads;
    const auto g_at = [&](int column) {
      Floats<N> g = row.rotated(column, -1, [&](int at) { return load<T, N>(d_heads, own * norm.shape.width + at); });
      const Floats<N> gain = load_or<float, N>(1, row.gain, column);
      for (int i = 0; i < N; ++i) g[i] *= gain[i];
      return g;
    };

    float mean_g_n = 0;
    if (norm.gain != nullptr) {
      row.for_columns([&](int column) {
        const Floats<N> x = load<T, N>(norm.x, row.begin + column), g = g_at(column);
        for (int i = 0; i < N; ++i) mean_g_n += g[i] * x[i] * row.inverse_deviation;
      });
      mean_g_n = row.mean_of(mean_g_n);
    }
    row.for_columns([&](int column) {
      Floats<N> d_x = g_at(column);
      if (row.gain != nullptr) {
        const Floats<N> x = load<T, N>(norm.x, row.begin + column);
        for (int i = 0; i < N; ++i) d_x[i] = (d_x[i] - x[i] * row.inverse_deviation * mean_g_n) * row.inverse_deviation;
      }
      store<T>(work.result, row.begin + column, d_x);
    });
  }
};

inline void rotate_heads(Stream stream, const RotateHeads& work) {
  const int pack = pack_size({work.half}, {work.rope_table, work.result, work.d_queries, work.d_keys, work.d_values});
  if (work.d_queries == nullptr) return launch_teams<RotateHeadsKernel>(stream, work, pack);
  launch_teams<RotateHeadsBackwardKernel>(stream, work, pack);
}

}  // namespace graft::kernels::cuda::GRAFT_GRID
