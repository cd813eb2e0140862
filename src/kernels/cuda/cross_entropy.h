// Cross-entropy over some rows of logits. It takes two kernels, so that ranks with shards of the vocabulary can
// all-reduce their sums in between.
#pragma once

#include <cfloat>

#include "kernels/cuda/packs.h"

namespace graft::kernels::cuda::GRAFT_GRID {

template <int N>
GRAFT_DEVICE Floats<N> soft_capped(Floats<N> x, float cap) {
  if (cap == 0) return x;
  const float inverse = 1 / cap;
  for (int i = 0; i < N; ++i) x[i] = cap * tanhf(x[i] * inverse);
  return x;
}

// Computes each row's log-sum-exp and its label's logit. A block takes a row, and each thread runs an online softmax.
template <class T, int N>
struct LogSumsKernel : Kernel {
  using Shared = OfWarps<float>;

  static GRAFT_DEVICE void run(const Thread& thread, Shared& shared, const CrossEntropy& work) {
    const int width = work.shape.width;
    const int64_t row = thread.block_x;
    float peak = -FLT_MAX;
    float sum = 0;
    GRAFT_UNROLL(2)
    for (int column = thread.index * N; column < width; column += kThreads * N) {
      const Floats<N> logits = soft_capped(load<T, N>(work.logits, row * width + column), work.cap);
      const float before = peak;
      for (int i = 0; i < N; ++i) peak = fmaxf(peak, logits[i]);
      sum *= quick_exp(before - peak);
      for (int i = 0; i < N; ++i) sum += quick_exp(logits[i] - peak);
    }
    const float highest = across_threads(thread, shared, kThreads, peak, Larger());
    sum = across_threads(thread, shared, kThreads, sum * quick_exp(peak - highest), Plus());
    if (thread.index != 0) return;
    const int64_t label = work.labels[row];
    work.log_sums[row] = highest + logf(sum);
    work.chosen[row] =
        label >= 0 && label < width ? soft_capped(load<T, 1>(work.logits, row * width + label), work.cap)[0] : 0;
  }
};

// Replaces the logits with their gradient: (softmax - one-hot) times the soft cap's derivative, 1 - tanh².
template <class T, int N>
struct LogitGradientsKernel : Kernel {
  static GRAFT_DEVICE void run(const Thread& thread, Shared&, const CrossEntropy& work) {
    const Cell cell = cell_of<N>(thread, work.shape.width);
    if (cell.row >= work.shape.rows) return;
    const float log_sum = work.log_sums[cell.row];
    const int64_t label = work.labels[cell.row] - cell.column;
    Floats<N> values = soft_capped(load<T, N>(work.logits, cell.offset), work.cap);
    const float inverse_cap = work.cap == 0 ? 0 : 1 / work.cap;
    for (int i = 0; i < N; ++i) {
      const float unit = values[i] * inverse_cap;
      values[i] =
          (quick_exp(values[i] - log_sum) - (i == label ? 1.0F : 0.0F)) * (1 - unit * unit) * work.gradient_scale;
    }
    store<T>(work.logits, cell.offset, values);
  }
};

inline void log_sums(Stream stream, const CrossEntropy& work) {
  const auto [type, rows, width] = work.shape;
  launch_as<LogSumsKernel>(type, pack_size({width}, {work.logits}), stream, {rows}, work);
}

inline void logit_gradients(Stream stream, const CrossEntropy& work) {
  launch_cells<LogitGradientsKernel>(stream, pack_size({work.shape.width}, {work.logits}), work);
}

}  // namespace graft::kernels::cuda::GRAFT_GRID
