// Segmented LoRA products for serving: one launch gives each run of a batch's rows its own adapter, of any rank.
#pragma once

#include "kernels/cuda/packs.h"

namespace graft::kernels::cuda::GRAFT_GRID {

inline constexpr int kTileRows = 4;  // This many rows share each read of the adapter.

// The jobs of one launch. Each job's region is split into tiles, and each block of threads computes one tile.
template <class Job>
struct Jobs {
  static constexpr int kMost = 64;

  struct Tile {
    const Job& job;
    int64_t first_row;  // Counted from the start of the batch.
    int rows;
    int first_column;  // Counted from the start of the region.
  };

  // Finds the tile of this thread's block, by binary search over the jobs.
  GRAFT_DEVICE Tile tile_of(const Thread& thread) const {
    int index = 0;
    for (int step = kMost / 2; step > 0; step /= 2) index += first_blocks[index + step] <= thread.block_x ? step : 0;
    const Region& region = jobs[index].region;
    const int tile = static_cast<int>(thread.block_x) - first_blocks[index];
    const int across = (region.columns + tile_columns - 1) / tile_columns;
    const int row = tile / across * kTileRows;
    return {jobs[index], region.first_row + row, std::min(int{kTileRows}, region.rows - row),
            tile % across * tile_columns};
  }

  int tile_columns;
  int first_blocks[kMost];  // Each job's first block. Unused entries hold the total number of blocks.
  Job jobs[kMost];
};

template <template <class, int> class Body, class Job>
void launch_jobs(Stream stream, int pack, int tile_columns, const Adapted& work, std::span<const Job> all) {
  for (size_t first = 0; first < all.size(); first += Jobs<Job>::kMost) {
    Jobs<Job> some{tile_columns, {}, {}};
    int64_t blocks = 0;
    for (size_t i = 0; i < Jobs<Job>::kMost; ++i) {
      some.first_blocks[i] = static_cast<int>(blocks);
      if (first + i >= all.size()) continue;
      const Region& region = (some.jobs[i] = all[first + i]).region;
      blocks += ceil_div(region.rows, kTileRows) * ceil_div(region.columns, tile_columns);
    }
    launch_as<Body>(work.shape.type, pack, stream, {blocks}, work, some);
  }
}

// u = x Aᵀ, with a warp for each row of A.
template <class T, int N>
struct ShrinkKernel : Kernel {
  static GRAFT_DEVICE void run(const Thread& thread, Shared&, const Adapted& work, const Jobs<Shrink>& jobs) {
    const auto tile = jobs.tile_of(thread);
    const int64_t width = work.shape.width;
    const int rank = tile.first_column + thread.index / kWarp;
    if (rank >= tile.job.region.columns) return;
    float sums[kTileRows] = {};
    GRAFT_UNROLL(2)
    for (int column = thread.index % kWarp * N; column < width; column += kWarp * N) {
      const Floats<N> a = load<float, N>(tile.job.a, rank * width + column);
      // A short tile repeats its last row, so that the loads need no branches.
      for (int row = 0; row < kTileRows; ++row) {
        const Floats<N> x = load<T, N>(work.wide, (tile.first_row + std::min(row, tile.rows - 1)) * width + column);
        for (int i = 0; i < N; ++i) sums[row] += x[i] * a[i];
      }
    }
    for (int row = 0; row < kTileRows; ++row) {
      const float sum = across_lanes(thread, kWarp, sums[row], Plus());
      if (row < tile.rows && thread.index % kWarp == 0)
        work.u[(tile.first_row + row) * work.u_width + tile.job.region.first_column + rank] = sum;
    }
  }
};

// y += u Bᵀ, then the gain and bias, with a thread for each pack of columns. Blocks are small, so that even a single
// row is spread over several multiprocessors.
template <class T, int N>
struct ExpandKernel : Kernel {
  static constexpr int kThreads = 64;

  static GRAFT_DEVICE void run(const Thread& thread, Shared&, const Adapted& work, const Jobs<Expand>& jobs) {
    const auto tile = jobs.tile_of(thread);
    const Expand& job = tile.job;
    const int column = tile.first_column + thread.index * N;
    if (column >= job.region.columns) return;
    Floats<N> sums[kTileRows] = {};
    GRAFT_UNROLL(4)
    for (int rank = 0; rank < job.rank; ++rank) {
      const Floats<N> b = load<float, N>(job.b, int64_t{rank} * job.region.columns + column);
      for (int row = 0; row < kTileRows; ++row) {
        const float u = work.u[(tile.first_row + std::min(row, tile.rows - 1)) * work.u_width + job.first_rank + rank];
        for (int i = 0; i < N; ++i) sums[row][i] += u * b[i];
      }
    }
    const Floats<N> gain = load_or<float, N>(1, job.gain, column);
    const Floats<N> bias = load_or<float, N>(0, job.bias, column);
    GRAFT_UNROLL(kTileRows)
    for (int row = 0; row < kTileRows; ++row) {
      if (row >= tile.rows) continue;
      const int64_t offset = (tile.first_row + row) * work.shape.width + job.region.first_column + column;
      Floats<N> y = load<T, N>(work.wide, offset);
      for (int i = 0; i < N; ++i) y[i] = (y[i] + sums[row][i]) * gain[i] + bias[i];
      store<T>(work.wide, offset, y);
    }
  }
};

inline void shrink(Stream stream, const Adapted& work, std::span<const Shrink> jobs) {
  int pack = pack_size({work.shape.width}, {work.wide});
  for (const Shrink& job : jobs) pack = std::min(pack, pack_size({}, {job.a}));
  launch_jobs<ShrinkKernel>(stream, pack, Kernel::kThreads / kWarp, work, jobs);
}

inline void expand(Stream stream, const Adapted& work, std::span<const Expand> jobs) {
  int pack = pack_size({work.shape.width}, {work.wide});
  for (const Expand& job : jobs)
    pack = std::min(pack, pack_size({job.region.first_column, job.region.columns}, {job.b, job.gain, job.bias}));
  launch_jobs<ExpandKernel>(stream, pack, ExpandKernel<float, 1>::kThreads * pack, work, jobs);
}

}  // namespace graft::kernels::cuda::GRAFT_GRID
