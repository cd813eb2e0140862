// Converts tensors to the types and shapes that the CUDA kernels take.
#pragma once

#include "ops/cuda/platform.h"

namespace graft::ops::cuda {

inline gpu::Type type_of(const Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  TORCH_INTERNAL_ASSERT(type == at::kFloat || type == at::kBFloat16 || type == at::kHalf);
  return type == at::kFloat ? gpu::Type::kF32 : type == at::kHalf ? gpu::Type::kF16 : gpu::Type::kBF16;
}

inline gpu::Shape shape_of(const Tensor& matrix) {
  TORCH_INTERNAL_ASSERT(matrix.dim() == 2);
  return {type_of(matrix), matrix.size(0), static_cast<int>(matrix.size(1))};
}

// Returns the tensor contiguous and detached from autograd.
inline Tensor plain(const Tensor& tensor) { return tensor.defined() ? data_of(tensor).contiguous() : tensor; }

inline Tensor same_shape(const Tensor& tensor) { return at::empty(tensor.sizes(), tensor.options()); }

}  // namespace graft::ops::cuda
