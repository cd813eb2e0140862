// Rounds adapters' factors into the matrices of ops::JoinedFactors. One launch takes many, with a row of blocks for
// each.
#pragma once

#include "kernels/cuda/packs.h"

namespace graft::kernels::cuda::GRAFT_GRID {

struct FactorJobs {
  static constexpr int kMost = 96;
  static constexpr int kBlocksForEach = 32;

  PlaceFactor jobs[kMost];
};

template <class T, int N>
struct PlaceFactorKernel : Kernel {
  static GRAFT_DEVICE void run(const Thread& thread, Shared&, const FactorJobs& all) {
    const PlaceFactor& job = all.jobs[thread.block_y];
    const int64_t count = int64_t{job.rows} * job.width;
    for (int64_t offset = offset_of<1>(thread); offset < count; offset += FactorJobs::kBlocksForEach * kThreads) {
      const int64_t row = offset / job.width;
      const int64_t column = offset - row * job.width - job.first_column;
      const bool is_inside = column >= 0 && column < job.columns;
      store<T>(job.to, offset, Floats<1>{{is_inside ? job.from[row * job.columns + column] * job.scale : 0}});
    }
  }
};

inline void place_factors(Stream stream, Type type, std::span<const PlaceFactor> jobs) {
  while (!jobs.empty()) {
    const size_t count = std::min<size_t>(jobs.size(), FactorJobs::kMost);
    FactorJobs some{};
    std::copy_n(jobs.begin(), count, some.jobs);
    launch_as<PlaceFactorKernel>(type, 1, stream, {FactorJobs::kBlocksForEach, static_cast<int64_t>(count)}, some);
    jobs = jobs.subspan(count);
  }
}

}  // namespace graft::kernels::cuda::GRAFT_GRID
