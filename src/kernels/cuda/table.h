// The table of all kernels. nvcc compiles it in gpu.cu, and the host's compiler in emulated.cpp.
#pragma once

#include "kernels/cuda/adapters.h"
#include "kernels/cuda/columns.h"
#include "kernels/cuda/cross_entropy.h"
#include "kernels/cuda/decode_attention.h"
#include "kernels/cuda/elementwise.h"
#include "kernels/cuda/factors.h"
#include "kernels/cuda/heads.h"
#include "kernels/cuda/nf4.h"
#include "kernels/cuda/norm.h"
#include "kernels/cuda/optimizer.h"

namespace graft::kernels::cuda::GRAFT_GRID {

inline Kernels table() {
  return {.norm_forward = norm_forward,
          .norm_backward = norm_backward,
          .scale_shift = scale_shift,
          .column_gradients = column_gradients,
          .rope = rope,
          .rotate_heads = rotate_heads,
          .place_factors = place_factors,
          .activation = activation,
          .dropout = dropout,
          .log_sums = log_sums,
          .logit_gradients = logit_gradients,
          .quantize = quantize,
          .dequantize = dequantize,
          .adamw = adamw,
          .sum_of_squares = sum_of_squares,
          .decode_attention = decode_attention,
          .shrink = shrink,
          .expand = expand};
}

}  // namespace graft::kernels::cuda::GRAFT_GRID
