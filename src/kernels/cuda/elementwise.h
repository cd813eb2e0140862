// RoPE, activations and dropout. Each thread computes one pack of the result.
#pragma once

#include "base/random.h"
#include "kernels/cuda/packs.h"

namespace graft::kernels::cuda::GRAFT_GRID {

// Returns the pack at `column` of a head whose packs `read` gives, rotated by the angles of `token`. A direction of -1
// undoes the rotation. The pack that it is rotated with is loaded too, which a nearby lane has brought to the cache.
template <int N, class Read>
GRAFT_DEVICE Floats<N> rotated_pack(const float* rope_table, int half, int64_t token, int column, float direction,
                                    const Read& read) {
  Floats<N> y = read(column);
  if (column >= 2 * half) return y;
  const bool second = column >= half;
  const Floats<N> partner = read(second ? column - half : column + half);
  const int64_t angle = token * 2 * half + column - (second ? half : 0);
  const Floats<N> cosine = load<float, N>(rope_table, angle);
  const Floats<N> sine = load<float, N>(rope_table, angle + half);
  const float sign = second ? direction : -direction;
  for (int i = 0; i < N; ++i) y[i] = y[i] * cosine[i] + sign * partner[i] * sine[i];
  return y;
}

template <class T, int N>
struct RopeKernel : Kernel {
  static GRAFT_DEVICE void run(const Thread& thread, Shared&, const Rope& work) {
    const Cell cell = cell_of<N>(thread, work.shape.width);
    if (cell.row >= work.shape.rows) return;
    const int64_t token = cell.row / work.heads;
    const int half = cell.row - token * work.heads < work.rotated_heads ? work.half : 0;
    const auto read = [&](int column) { return load<T, N>(work.x, cell.offset - cell.column + column); };
    store<T>(work.y, cell.offset, rotated_pack<N>(work.rope_table, half, token, cell.column, work.direction, read));
  }
};

// SiLU and tanh-GELU are both x * sigmoid(linear * x + cubic * x³), since 1 + tanh z = 2 sigmoid(2z).
struct Gate {
  static Gate of(Nonlinearity function) {
    constexpr float kGelu = 1.5957691216057308F;  // 2 sqrt(2 / π)
    return function == Nonlinearity::kSilu ? Gate{1, 0} : Gate{kGelu, kGelu * 0.044715F};
  }

  GRAFT_DEVICE float sigmoid(float x) const { return quick_inverse(1 + quick_exp(-x * (linear + cubic * x * x))); }
  GRAFT_DEVICE float slope(float x, float sigma) const {
    return sigma + sigma * (1 - sigma) * x * (linear + 3 * cubic * x * x);
  }

  float linear, cubic;
};

template <class T, int N>
struct ActivationKernel : Kernel {
  static GRAFT_DEVICE void run(const Thread& thread, Shared&, const Activation& work, const Gate& gate) {
    const int width = work.shape.width;
    const Cell cell = cell_of<N>(thread, width);
    if (cell.row >= work.shape.rows) return;
    const int64_t left = work.gated ? cell.offset + cell.row * width : cell.offset;
    const Pack<T, N> stored = pack_at<T, N>(work.x, left);
    Floats<N> right = load_or<T, N>(1, work.gated ? work.x : nullptr, left + width);
    Floats<N> x = widened(stored);
    if (work.d_y == nullptr) {
      for (int i = 0; i < N; ++i) x[i] = x[i] * gate.sigmoid(x[i]) * right[i];
      store<T>(work.result, cell.offset, x);
      return;
    }
    const Floats<N> d_y = load<T, N>(work.d_y, cell.offset);
    for (int i = 0; i < N; ++i) {
      const float sigma = gate.sigmoid(x[i]);
      const float d_left = d_y[i] * right[i] * gate.slope(x[i], sigma);
      right[i] = d_y[i] * x[i] * sigma;
      x[i] = d_left;
    }
    store<T>(work.result, left, x);
    if (work.gated) store<T>(work.result, left + width, right);
  }
};

template <class T, int N>
struct DropoutKernel : Kernel {
  static GRAFT_DEVICE void run(const Thread& thread, Shared&, const Dropout& work, uint32_t threshold) {
    const Cell cell = cell_of<N>(thread, work.shape.width);
    if (cell.row >= work.shape.rows) return;
    Floats<N> y = load<T, N>(work.x, cell.offset);
    const uint32_t key = mix32(static_cast<uint32_t>(work.keys[cell.row]) ^ mix32(work.site));
    const float kept = 1 / (1 - work.probability);
    for (int i = 0; i < N; ++i)
      y[i] *= mix32(key ^ (work.first_column + cell.column + i) * kMixFirst) >= threshold ? kept : 0;
    store<T>(work.y, cell.offset, y);
  }
};

inline void rope(Stream stream, const Rope& work) {
  launch_cells<RopeKernel>(stream, pack_size({work.shape.width, work.half}, {work.x, work.y, work.rope_table}), work);
}

inline void activation(Stream stream, const Activation& work) {
  launch_cells<ActivationKernel>(stream, pack_size({work.shape.width}, {work.x, work.result, work.d_y}), work,
                                 Gate::of(work.function));
}

inline void dropout(Stream stream, const Dropout& work) {
  launch_cells<DropoutKernel>(stream, pack_size({work.shape.width}, {work.x, work.y}), work,
                              drop_threshold(work.probability));
}

}  // namespace graft::kernels::cuda::GRAFT_GRID
