// Converts tensors to the raw views that the CPU kernels take. A view doesn't keep its tensor alive. The view of an
// undefined tensor has null data.
#pragma once

#include "kernels/cpu/matmul.h"
#include "ops/backend.h"

namespace graft::ops {

namespace cpu = kernels::cpu;

inline float* floats(const Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  TORCH_INTERNAL_ASSERT(tensor.is_contiguous());
  return tensor.data_ptr<float>();
}

inline cpu::Matrix view(const Tensor& matrix) {
  if (!matrix.defined()) return {};
  TORCH_INTERNAL_ASSERT(matrix.dim() == 2 && (matrix.stride(1) == 1 || matrix.size(1) == 1));
  return {matrix.data_ptr<float>(), matrix.size(0), matrix.size(1), matrix.stride(0)};
}

// The result is [out, in], or [in, out] if the weight is stored transposed.
inline cpu::Stored stored(const Weight& weight) {
  const Tensor& values = weight.values;
  TORCH_INTERNAL_ASSERT(values.is_contiguous());
  if (weight.is_nf4())
    return {values.data_ptr(),     cpu::Format::kNF4,         weight.out, weight.in, weight.in, 0,
            floats(weight.scales), weight.code_values->data()};
  const int64_t rows = weight.stored_rows(), columns = weight.stored_columns();
  if (weight.encoding) {
    return {.data = values.data_ptr(),
            .format = cpu::Format::kEncodedRows,
            .rows = rows,
            .columns = columns,
            .stride = columns,
            .scales = weight.scales.defined() ? weight.scales.data_ptr() : nullptr,
            .encoding = weight.encoding.get()};
  }
  const auto type = values.scalar_type();
  TORCH_INTERNAL_ASSERT(type == at::kFloat || type == at::kBFloat16 || type == at::kHalf);
  const auto format = type == at::kFloat  ? cpu::Format::kF32
                      : type == at::kHalf ? cpu::Format::kF16
                                          : cpu::Format::kBF16;
  return {values.data_ptr(), format, rows, columns, columns};
}

inline cpu::Stored stored(const Tensor& matrix) { return cpu::Stored::of(view(matrix)); }

// Returns the tensor without its autograd graph. A leaf has no graph, so it is returned as it is, which is quicker.
inline Tensor outside_graph(const Tensor& tensor) {
  return tensor.defined() && tensor.is_leaf() ? tensor : data_of(tensor);
}

// Returns the product c = aᵀ b, whose inner dimension is the tokens.
inline cpu::Product gradient_product(cpu::Matrix c, cpu::ConstMatrix a, cpu::ConstMatrix b,
                                     cpu::Arithmetic arithmetic) {
  return {c, {{.a = a, .transpose_a = true, .b = cpu::Stored::of(b), .arithmetic = arithmetic}}};
}

inline cpu::Prepared prepared_forward(const Weight& weight) { return {floats(weight.prepared.forward), weight.in}; }
inline cpu::Prepared prepared_backward(const Weight& weight) { return {floats(weight.prepared.backward), weight.out}; }

inline cpu::Dropout view(const Dropout& dropout) {
  return {dropout.probability, dropout.site, dropout.probability > 0 ? dropout.keys.data_ptr<int64_t>() : nullptr,
          dropout.first_column};
}

}  // namespace graft::ops
