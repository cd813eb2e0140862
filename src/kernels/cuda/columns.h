// Per-column scales and shifts (DoRA's magnitude, biases), and the gradients of those and of a norm's gain and bias.
#pragma once

#include "kernels/cuda/packs.h"

namespace graft::kernels::cuda::GRAFT_GRID {

template <class T, int N>
struct ScaleShiftKernel : Kernel {
  static GRAFT_DEVICE void run(const Thread& thread, Shared&, const ScaleShift& work) {
    const Cell cell = cell_of<N>(thread, work.shape.width);
    if (cell.row >= work.shape.rows) return;
    Floats<N> y = load<T, N>(work.x, cell.offset);
    const Floats<N> scale = load_or<float, N>(1, work.scale, cell.column);
    const Floats<N> shift = load_or<float, N>(0, work.shift, cell.column);
    for (int i = 0; i < N; ++i) y[i] = y[i] * scale[i] + shift[i];
    store<T>(work.y, cell.offset, y);
  }
};

// Each thread sums one pack of columns over one slice of rows. There are no atomics, so the sums are deterministic.
template <class T, int N>
struct ColumnGradientsKernel : Kernel {
  static GRAFT_DEVICE void run(const Thread& thread, Shared&, const ColumnGradients& work) {
    const int width = work.shape.width;
    const Cell slice = cell_of<N>(thread, width);
    const int64_t first = slice.row * kSliceRows;
    if (first >= work.shape.rows) return;
    const int64_t end = std::min(first + kSliceRows, work.shape.rows);
    const int norms = work.moments != nullptr ? width / work.norm_width : 0;
    const int own_norm = work.moments != nullptr ? slice.column / work.norm_width : 0;
    const Floats<N> scale = load_or<float, N>(1, work.scale, slice.column);
    Floats<N> d_scale{}, d_shift{};
    GRAFT_UNROLL(2)
    for (int64_t row = first; row < end; ++row) {
      const int64_t offset = row * width + slice.column;
      const Pack<T, N> stored = pack_at<T, N>(work.d_y, offset);
      const Floats<N> x = load_or<T, N>(0, work.x, offset);
      Floats<N> d_y = widened(stored);
      const int64_t norm = 2 * (row * norms + own_norm);
      const float mean = work.moments != nullptr ? work.moments[norm] : 0;
      const float inverse_deviation = work.moments != nullptr ? work.moments[norm + 1] : 1;
      for (int i = 0; i < N; ++i) {
        d_scale[i] += d_y[i] * ((x[i] - mean) * inverse_deviation);
        d_shift[i] += d_y[i];
        d_y[i] *= scale[i];
      }
      if (work.d_x != nullptr) store<T>(work.d_x, offset, d_y);
    }
    if (work.d_scale != nullptr) store<float>(work.d_scale, slice.offset, d_scale);
    if (work.d_shift != nullptr) store<float>(work.d_shift, slice.offset, d_shift);
  }
};

inline void scale_shift(Stream stream, const ScaleShift& work) {
  launch_cells<ScaleShiftKernel>(stream, pack_size({work.shape.width}, {work.x, work.scale, work.shift, work.y}), work);
}

inline void column_gradients(Stream stream, const ColumnGradients& work) {
  const auto [type, rows, width] = work.shape;
  const int pack =
      pack_size({width, work.norm_width}, {work.d_y, work.x, work.d_scale, work.d_shift, work.scale, work.d_x});
  launch_as<ColumnGradientsKernel>(type, pack, stream, grid_of_cells(ceil_div(rows, kSliceRows) * width, pack), work);
}

}  // namespace graft::kernels::cuda::GRAFT_GRID
