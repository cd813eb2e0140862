// CudaBackend's conversion of weights to a product's type, and its operations that have no gradient.
#include "ops/cuda/backend.h"

#include "ops/cuda/views.h"

namespace graft::ops::cuda {

CudaBackend::CudaBackend(std::shared_ptr<const Platform> platform, at::ScalarType type, Scratch scratch)
    : CheckedBackend(at::device(platform->device).dtype(type)), platform_(std::move(platform)), scratch_(scratch) {}

std::string CudaBackend::description() const {
  const auto type = activations().dtype();
  return fmt::format(
      "CUDA kernels on {}, {}{}", platform_->name(),
      type == at::kFloat  ? "fp32"
      : type == at::kHalf ? "fp16"
                          : "bf16",
      given_up_.none() ? "" : fmt::format(", with reference implementations for {} of them", given_up_.count()));
}

void* CudaBackend::address(const Tensor& tensor) const {
  if (!tensor.defined()) return nullptr;
  TORCH_INTERNAL_ASSERT(tensor.device() == device() && tensor.is_contiguous(), "a kernel was given a tensor on ",
                        tensor.device(), " with strides ", tensor.strides());
  return tensor.data_ptr();
}

Tensor CudaBackend::matrix_of(const Weight& weight, at::ScalarType type) const {
  if (!weight.is_packed()) {
    const Tensor stored = data_of(weight.values).to(type);
    return weight.transposed ? stored.t() : stored;
  }
  if (!weight.is_nf4() || !has(Operation::kDequantize)) return weight.expanded().to(type);
  Tensor matrix = at::empty({weight.out, weight.in}, activations().dtype(type));
  launch(&gpu::Kernels::dequantize,
         gpu::Nf4{type_of(matrix), matrix.numel(), address(matrix), address_as<uint8_t>(weight.values),
                  floats(weight.scales), *weight.code_values});
  return matrix;
}

Tensor CudaBackend::row_squares(const Weight& weight) const {
  return Backend::row_squares(Weight::of(matrix_of(weight, at::kFloat)));
}

Weight CudaBackend::quantize_nf4(const Weight& weight) const {
  if (!has(Operation::kQuantize) || weight.is_packed()) return Backend::quantize_nf4(weight);
  const Tensor values = plain(matrix_of(weight, weight.values.scalar_type()));
  const Tensor codes = values.new_empty({kernels::ceil_div(values.numel(), 2)}, at::kByte);
  const Tensor scales = values.new_empty({kernels::ceil_div(values.numel(), kernels::kNf4Block)}, at::kFloat);
  launch(&gpu::Kernels::quantize,
         gpu::Nf4{type_of(values), values.numel(), address(values), address_as<uint8_t>(codes), floats(scales)});
  return {codes, scales, weight.out, weight.in};
}

Tensor CudaBackend::sum_of_squares(const Tensor& values) const {
  if (!has(Operation::kSumOfSquares)) return Backend::sum_of_squares(values);
  constexpr int64_t kPartValues = 4096;
  constexpr int64_t kMostParts = 1024;  // The largest GPU runs about this many blocks at once.
  const Tensor sums =
      values.new_empty({std::min(kernels::ceil_div(values.numel(), kPartValues), kMostParts)}, at::kDouble);
  launch(&gpu::Kernels::sum_of_squares,
         gpu::SumOfSquares{values.numel(), floats(values), static_cast<int>(sums.numel()), address_as<double>(sums)});
  return sums.sum();
}

void CudaBackend::adamw(const kernels::AdamWStep& step, const AdamWState& state) const {
  if (!has(Operation::kAdamW)) return Backend::adamw(step, state);
  launch(&gpu::Kernels::adamw, gpu::AdamW{step, state.weights.numel(), floats(state.weights), floats(state.gradients),
                                          floats(state.mean), floats(state.variance), floats(state.gradient_scale)});
}

}  // namespace graft::ops::cuda
