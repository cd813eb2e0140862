// The part of LibTorch that the engine uses: a quarter of torch/torch.h's compile time. It is precompiled.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "base/error.h"

namespace graft {

using at::Tensor;

// Whether an operation on it must record a backward pass.
inline bool needs_gradient(const Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && at::GradMode::is_enabled();
}

// Returns the buffer in which an optimiser collects a parameter's gradient, so that a backward pass can add to it in
// place. It is undefined for any other tensor.
inline Tensor gradient_buffer(const Tensor& tensor) {
  return tensor.requires_grad() && tensor.is_leaf() ? tensor.grad() : Tensor();
}

// Returns a tensor with the same memory, outside any graph.
inline Tensor data_of(const Tensor& tensor) { return tensor.defined() ? tensor.tensor_data() : tensor; }

}  // namespace graft
