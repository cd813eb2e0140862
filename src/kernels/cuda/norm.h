// RMSNorm and LayerNorm. A team of threads takes each row: a few lanes for a head, and up to a whole block for a hidden
// state. Each thread has about two packs, and reloads them from the cache in each pass, so any width needs the same few
// registers.
#pragma once

#include "kernels/cuda/packs.h"

namespace graft::kernels::cuda::GRAFT_GRID {

struct Moments {
  float mean;
  float inverse_deviation;
};

// One thread's view of its team's row. A team with no row, or whose row is a value head, still joins in the reductions.
template <int N>
struct NormRow {
  GRAFT_DEVICE NormRow(const Thread& thread, OfWarps<float>& shared, const Norm& norm, int team)
      : thread(thread), shared(shared), norm(norm), team(team) {
    index = thread.block_x * (Kernel::kThreads / team) + thread.index / team;
    begin = index * norm.shape.width;
    first = (thread.index & (team - 1)) * N;
    end = index < norm.shape.rows ? norm.shape.width : 0;
    const int head = norm.key_heads == 0 ? 0 : static_cast<int>(index % (norm.query_heads + 2 * norm.key_heads));
    gain = head < norm.query_heads ? norm.gain : head < norm.query_heads + norm.key_heads ? norm.key_gain : nullptr;
  }

  template <class Visit>
  GRAFT_DEVICE void for_columns(const Visit& visit) const {
    GRAFT_UNROLL(1)
    for (int column = first; column < end; column += team * N) visit(column);
  }

  GRAFT_DEVICE float mean_of(float partial_sum) const {
    return across_threads(thread, shared, team, partial_sum, Plus()) / static_cast<float>(norm.shape.width);
  }

  // Computes the row's moments. The first pass gets each pack from `first_read`, and a later pass reads the row from
  // `x`.
  template <class T, class Read>
  GRAFT_DEVICE Moments moments(const void* x, const Read& first_read) const {
    float sum = 0;
    float squares = 0;
    for_columns([&](int column) {
      const Floats<N> values = first_read(begin + column);
      for (int i = 0; i < N; ++i) {
        sum += values[i];
        squares += values[i] * values[i];
      }
    });
    float mean = 0;
    if (norm.kind == NormKind::kLayer) {  // A second pass avoids the cancellation in E[x²] - mean².
      mean = mean_of(sum);
      squares = 0;
      for_columns([&](int column) {
        const Floats<N> values = load<T, N>(x, begin + column);
        for (int i = 0; i < N; ++i) squares += (values[i] - mean) * (values[i] - mean);
      });
    }
    return {mean, inverse_root(mean_of(squares) + norm.epsilon)};
  }

  const Thread& thread;
  OfWarps<float>& shared;
  const Norm& norm;
  int team;
  int64_t index, begin;
  int first, end;
  const float* gain;  // Null for a row that passes unchanged.
};

template <class T, int N>
struct NormForwardKernel : Kernel {
  using Shared = OfWarps<float>;

  static GRAFT_DEVICE void run(const Thread& thread, Shared& shared, const NormForward& work, int team) {
    const Norm& norm = work.norm;
    const NormRow<N> row(thread, shared, norm, team);
    const void* x = work.addend != nullptr ? work.sum : norm.x;
    const Moments moments = row.template moments<T>(x, [&](int64_t offset) {
      const Pack<T, N> own = pack_at<T, N>(norm.x, offset);
      if (work.addend == nullptr) return widened(own);
      Floats<N> sum = load<T, N>(work.addend, offset);
      for (int i = 0; i < N; ++i) sum[i] += widened(own[i]);
      return widened(store<T>(work.sum, offset, sum));  // Use the rounded sum, which the backward pass will see.
    });
    row.for_columns([&](int column) {
      Floats<N> y = load<T, N>(x, row.begin + column);
      if (row.gain != nullptr) {
        const Floats<N> gain = load<float, N>(row.gain, column);
        const Floats<N> bias = load_or<float, N>(0, norm.bias, column);
        for (int i = 0; i < N; ++i) y[i] = (y[i] - moments.mean) * moments.inverse_deviation * gain[i] + bias[i];
      }
      store<T>(work.y, row.begin + column, y);
    });
  }
};

// With n the normalised row and g = d_y * gain: d_x = (g - n * mean(g * n) - mean(g)) / deviation. RMSNorm has no
// mean(g).
template <class T, int N>
struct NormBackwardKernel : Kernel {
  using Shared = OfWarps<float>;

  static GRAFT_DEVICE void run(const Thread& thread, Shared& shared, const NormBackward& work, int team) {
    const Norm& norm = work.norm;
    const NormRow<N> row(thread, shared, norm, team);
    const Moments moments = row.template moments<T>(norm.x, [&](int64_t at) { return load<T, N>(norm.x, at); });
    if (work.moments != nullptr && row.first == 0 && row.end > 0) {
      work.moments[2 * row.index] = moments.mean;
      work.moments[2 * row.index + 1] = moments.inverse_deviation;
    }
    const auto read = [&](int column, Floats<N>& n, Floats<N>& g) {
      n = load<T, N>(norm.x, row.begin + column);
      g = load<T, N>(work.d_y, row.begin + column);
      const Floats<N> gain = load_or<float, N>(1, row.gain, column);
      for (int i = 0; i < N; ++i) {
        n[i] = (n[i] - moments.mean) * moments.inverse_deviation;
        g[i] *= gain[i];
      }
    };

    float mean_g_n = 0;
    float mean_g = 0;
    row.for_columns([&](int column) {
      Floats<N> n, g;
      read(column, n, g);
      for (int i = 0; i < N; ++i) {
        mean_g_n += g[i] * n[i];
        mean_g += g[i];
      }
    });
    mean_g_n = row.mean_of(mean_g_n);
    mean_g = norm.kind == NormKind::kLayer ? row.mean_of(mean_g) : 0;

    row.for_columns([&](int column) {
      Floats<N> d_x = load_or<T, N>(0, work.d_residual, row.begin + column);
      Floats<N> n, g;
      read(column, n, g);
      for (int i = 0; i < N; ++i)
        d_x[i] += row.gain == nullptr ? g[i] : (g[i] - n[i] * mean_g_n - mean_g) * moments.inverse_deviation;
      store<T>(work.d_x, row.begin + column, d_x);
    });
  }
};

// `largest_pack` is what the work's other sizes and addresses allow.
template <template <class, int> class Body, class Work>
void launch_teams(Stream stream, const Work& work, int largest_pack) {
  const Norm& norm = work.norm;
  const int pack = std::min(pack_size({norm.shape.width}, {norm.x, norm.gain, norm.bias, norm.key_gain}), largest_pack);
  const int team = threads_for(ceil_div(norm.shape.width, 2 * pack), Kernel::kThreads);
  launch_as<Body>(norm.shape.type, pack, stream, {ceil_div(norm.shape.rows, Kernel::kThreads / team)}, work, team);
}

inline void norm_forward(Stream stream, const NormForward& work) {
  launch_teams<NormForwardKernel>(stream, work, pack_size({}, {work.y, work.addend, work.sum}));
}

inline void norm_backward(Stream stream, const NormBackward& work) {
  launch_teams<NormBackwardKernel>(stream, work, pack_size({}, {work.d_y, work.d_x, work.d_residual}));
}

}  // namespace graft::kernels::cuda::GRAFT_GRID
