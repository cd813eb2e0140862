// Implements grid.h under nvcc. This is the only kernel code that the emulation doesn't run.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <stdexcept>

#include "kernels/cuda/kernels.h"

#define GRAFT_GRID gpu
#define GRAFT_DEVICE __device__ __forceinline__
#define GRAFT_PRAGMA(text) _Pragma(#text)
#define GRAFT_UNROLL(times) GRAFT_PRAGMA(unroll times)

namespace graft::kernels::cuda::gpu {

struct Thread {
  int index;
  int64_t block_x;
  int block_y;

  GRAFT_DEVICE void barrier() const { __syncthreads(); }
  template <class T>
  GRAFT_DEVICE T exchange(T value, int lane_mask) const {
    return __shfl_xor_sync(0xffffffffU, value, lane_mask);
  }
};

using Bf16 = __nv_bfloat16;
using F16 = __half;

GRAFT_DEVICE float widened(Bf16 x) { return __bfloat162float(x); }
GRAFT_DEVICE float widened(F16 x) { return __half2float(x); }
GRAFT_DEVICE void round_into(Bf16& to, float x) { to = __float2bfloat16_rn(x); }
GRAFT_DEVICE void round_into(F16& to, float x) { to = __float2half_rn(x); }

GRAFT_DEVICE float quick_exp(float x) { return __expf(x); }
GRAFT_DEVICE float quick_inverse(float x) { return __fdividef(1.0F, x); }
GRAFT_DEVICE float inverse_root(float x) { return rsqrtf(x); }

// __grid_constant__ lets a body index an array among its arguments in place, without a copy for each thread.
template <class Body, class... Arguments>
__global__ void __launch_bounds__(Body::kThreads) entry(const __grid_constant__ Arguments... arguments) {
  __shared__ typename Body::Shared shared;
  Body::run(Thread{static_cast<int>(threadIdx.x), blockIdx.x, static_cast<int>(blockIdx.y)}, shared, arguments...);
}

inline void require(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clear the error, or LibTorch's next launch would report it as its own.
  throw std::runtime_error(std::string("a CUDA kernel could not start: ") + cudaGetErrorString(status));
}

template <class Body, class... Arguments>
void start(Stream stream, int64_t blocks_x, int64_t blocks_y, const Arguments&... arguments) {
  require(cudaSetDevice(stream.device));  // Each host thread has a current device of its own.
  const dim3 blocks(static_cast<unsigned>(blocks_x), static_cast<unsigned>(blocks_y));
  entry<Body, Arguments...><<<blocks, Body::kThreads, 0, static_cast<cudaStream_t>(stream.handle)>>>(arguments...);
  require(cudaGetLastError());
}

}  // namespace graft::kernels::cuda::gpu
