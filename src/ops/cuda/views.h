// Converts tensors to the types and shapes that the CUDA kernels take.
#pragma once

#include "ops/cuda/platform.h"

namespace graft::ops::cuda {

inline gpu::Type type_of(at::ScalarType type) {
  TORCH_INTERNAL_ASSERT(type == at::kFloat || type == at::kBFloat16 || type == at::kHalf);
  return type == at::kFloat ? gpu::Type::kF32 : type == at::kHalf ? gpu::Type::kF16 : gpu::Type::kBF16;
}

inline gpu::Type type_of(const Tensor& tensor) { return type_of(tensor.scalar_type()); }

inline gpu::Shape shape_of(const Tensor& matrix) {
  TORCH_INTERNAL_ASSERT(matrix.dim() == 2);
  return {type_of(matrix), matrix.size(0), static_cast<int>(matrix.size(1))};
}

// Returns the tensor contiguous and detached from autograd.
inline Tensor plain(const Tensor& tensor) { return tensor.defined() ? data_of(tensor).contiguous() : tensor; }

inline Tensor same_shape(const Tensor& tensor) { return at::empty(tensor.sizes(), tensor.options()); }

// Views two matrices as one, if the second's rows follow the first's in memory. Otherwise the result is undefined.
inline Tensor end_to_end(const Tensor& first, const Tensor& second) {
  if (!first.defined() || !second.defined() || !first.is_alias_of(second) || first.dtype() != second.dtype() ||
      first.size(1) != second.size(1) || !first.is_contiguous() || !second.is_contiguous() ||
      first.storage_offset() + first.numel() != second.storage_offset())
    return {};
  return data_of(first).as_strided({first.size(0) + second.size(0), first.size(1)}, {first.size(1), 1});
}

// The same for two dense weights that are stored as [out, in].
inline Tensor end_to_end(const Weight& first, const Weight& second) {
  const bool are_plain = !first.is_packed() && !second.is_packed() && !first.transposed && !second.transposed;
  return are_plain ? end_to_end(first.values, second.values) : Tensor();
}

}  // namespace graft::ops::cuda
