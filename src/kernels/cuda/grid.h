// The interface between a kernel's body and the machine. It has two implementations, grid_gpu.cuh for nvcc and
// grid_emulated.h for the host, each in its own namespace so that one program can hold both. A kernel is a class with
// kThreads, a type Shared for its shared memory, and run(thread, shared, arguments...).
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/cuda/kernels.h"

#ifdef __CUDACC__
#include "kernels/cuda/grid_gpu.cuh"
#else
#include "kernels/cuda/grid_emulated.h"
#endif

namespace graft::kernels::cuda::GRAFT_GRID {

inline constexpr int kWarp = 32;

// The defaults that a kernel inherits.
struct Kernel {
  static constexpr int kThreads = 256;
  struct Shared {};
};

struct Grid {
  int64_t x = 1;
  int64_t y = 1;
};

template <class Body, class... Arguments>
void launch(Stream stream, Grid grid, const Arguments&... arguments) {
  static_assert((sizeof(Arguments) + ... + 0) <= 4000, "a launch takes 4 KiB of parameters");
  if (grid.x > 0 && grid.y > 0) start<Body>(stream, grid.x, grid.y, arguments...);
}

struct Plus {
  template <class T>
  GRAFT_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Larger {
  GRAFT_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Reduces `value` over each group of `lanes` lanes, a power of two. The whole warp must call it, and each lane gets its
// group's result.
template <class T, class Combine>
GRAFT_DEVICE T across_lanes(const Thread& thread, int lanes, T value, Combine combine) {
  for (int mask = lanes / 2; mask > 0; mask /= 2) value = combine(value, thread.exchange(value, mask));
  return value;
}

// Shared memory for across_threads: one value for each warp.
template <class T>
struct OfWarps {
  T values[Kernel::kThreads / kWarp];
};

// Like across_lanes, for groups that may be larger than a warp. The whole block must call it.
template <class T, class Combine>
GRAFT_DEVICE T across_threads(const Thread& thread, OfWarps<T>& shared, int threads, T value, Combine combine) {
  value = across_lanes(thread, threads < kWarp ? threads : kWarp, value, combine);
  if (threads <= kWarp) return value;
  if (thread.index % kWarp == 0) shared.values[thread.index / kWarp] = value;
  thread.barrier();
  const int first = (thread.index & -threads) / kWarp;
  value = shared.values[first];
  for (int warp = 1; warp < threads / kWarp; ++warp) value = combine(value, shared.values[first + warp]);
  thread.barrier();  // The next call overwrites `shared`, so all must have read it.
  return value;
}

}  // namespace graft::kernels::cuda::GRAFT_GRID
