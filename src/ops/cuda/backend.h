// The backend that runs the operations with Graft's CUDA kernels, cuBLAS and flash attention.
#pragma once

#include <bitset>

#include "ops/autograd.h"
#include "ops/cuda/device.h"
#include "ops/cuda/platform.h"

namespace graft::ops::cuda {

// The units that are checked at first use, and that fall back to their reference implementation if they fail. Each uses
// only its own kernels and those of the operations listed before it.
enum class Operation {
  kDequantize,
  kQuantize,
  kLinear,
  kScaleShift,
  kNorm,
  kHeadNorm,
  kRope,
  kActivation,
  kDropout,
  kAttention,
  kRotaryAttention,
  kExperts,
  kHeadLoss,
  kAdamW,
  kSumOfSquares,
  kPagedAttention,
  kAdapters,
};
inline constexpr size_t kOperations = static_cast<size_t>(Operation::kAdapters) + 1;

// The limit on the size of a temporary buffer.
struct Scratch {
  int64_t bytes = int64_t{1} << 30;  // The memory plan assumes this limit.
};

// This class includes no CUDA header, so the same code runs over the emulated grid. No method waits for the device,
// except where it falls back to a reference implementation that does. The backend must outlive every autograd graph
// that it helped to build.
class CudaBackend : public CheckedBackend {
 public:
  CudaBackend(std::shared_ptr<const Platform> platform, at::ScalarType type, Scratch scratch = {});

  void use_reference(Operation operation) { given_up_.set(static_cast<size_t>(operation)); }

  std::string description() const override;
  Tensor linear(const Activation& x, const std::vector<LinearPart>& parts) const override;
  Activation scale_shift(const Tensor& x, const Tensor& scale, const Tensor& shift) const override;
  Activation norm(const Tensor& x, const Norm& norm) const override;
  Activation activate(const Activation& x, kernels::Nonlinearity function, bool gated) const override;
  Activation dropout(const Activation& x, const Dropout& dropout) const override;
  Stream add_norm(const Tensor& a, const Tensor& b, const Norm& next) const override;
  Activation residual_norm(const Tensor& x, const Norm& norm, const Residual& residual) const override;
  Tensor head_norm(const Tensor& qkv, const Heads& heads, const Norm& query, const Norm& key) const override;
  Tensor rope(const Tensor& qkv, const Heads& heads, const Tensor& rope_table) const override;
  Tensor attention(const Tensor& qkv, const Attention& attention, const Tensor& earlier) const override;
  Tensor rotary_attention(Tensor qkv, const Rotation& rotation, const Attention& attention) const override;
  Tensor grouped_linear(const Activation& x, const GroupedLinear& layer) const override;
  TokenLosses head_loss(const Tensor& x, const Weight& head, const Tensor& labels, const HeadLoss& loss) const override;
  Tensor shrink(const Tensor& x, std::span<const PatchedRows> runs, int64_t width) const override;
  void expand(const Tensor& u, std::span<const PatchedRows> runs, const Tensor& y) const override;
  void rescale(std::span<const PatchedRows> runs, const Tensor& y) const override;
  Tensor paged_attention(const Tensor& qkv, const Attention& attention, const Tensor& cache,
                         const Pages& pages) const override;
  bool joins_factors() const override { return has(Operation::kLinear); }
  std::vector<JoinedFactors> join_factors(std::span<const std::vector<LinearPart>> layers) const override;
  Tensor row_squares(const Weight& weight) const override;
  Weight quantize_nf4(const Weight& weight) const override;
  Tensor sum_of_squares(const Tensor& values) const override;
  void adamw(const kernels::AdamWStep& step, const AdamWState& state) const override;

 private:
  struct LinearProducts;
  struct SavedLinear;
  struct Attended;
  struct ColumnSums;

  bool has(Operation operation) const { return !given_up_.test(static_cast<size_t>(operation)); }

  template <class... Parameters, class... Arguments>
  void launch(void (*gpu::Kernels::*kernel)(gpu::Stream, Parameters...), const Arguments&... arguments) const {
    (platform_->kernels.*kernel)(platform_->stream(), arguments...);
  }

  // Returns a tensor's device pointer, or null for an undefined tensor. It throws for a tensor that is on another
  // device or isn't contiguous, which would crash the kernel.
  void* address(const Tensor& tensor) const;
  template <class T>
  T* address_as(const Tensor& tensor) const {
    return address(tensor) != nullptr ? tensor.data_ptr<T>() : nullptr;
  }
  float* floats(const Tensor& tensor) const { return address_as<float>(tensor); }

  // Returns the weight as [out, in] in `type`. The result may be a transposed view.
  Tensor matrix_of(const Weight& weight, at::ScalarType type) const;
  // Adds scale * a b to `sum`, which is f32. Each may be a batch of matrices.
  void add_product(const Tensor& sum, const Tensor& a, const Tensor& b, double scale = 1) const;
  std::vector<Tensor> linear_backward(const Tensor& d_y, const SavedLinear& saved) const;

  // Returns the experts' weights as [experts, out, in] in `type`. The result may be a view.
  Tensor stack_of(const std::vector<std::vector<Weight>>& experts, at::ScalarType type) const;
  Tensor grouped_product(const Activation& x, const Tensor& ends, const Activation::Recipe& stack,
                         std::vector<Tensor> sources, const Backward& to_sources) const;

  gpu::Norm view(const Tensor& x, const Norm& norm) const;
  ColumnSums column_sums(gpu::ColumnGradients work, bool of_scale, bool of_shift) const;
  std::vector<Tensor> norm_backward(const gpu::Norm& norm, const Tensor& d_y, const Tensor& d_residual, bool of_gain,
                                    bool of_bias) const;

  bool flash_takes(const Tensor& qkv, const Attention& attention) const;
  bool flash_trains(const Tensor& qkv, const Attention& attention) const;
  Attended attend(const Tensor& qkv, const Attention& attention) const;
  Tensor batched_paged_attention(const Tensor& qkv, const Attention& attention, const Tensor& cache,
                                 const Pages& pages) const;
  void attend_to_prompts(const Tensor& qkv, const Attention& attention, const Tensor& cache, const Tensor& table,
                         const Tensor& out) const;

  std::shared_ptr<const Platform> platform_;
  Scratch scratch_;
  std::bitset<kOperations> given_up_;
};

// Compares each operation with its reference implementation on the platform. For any that differs, it warns and makes
// the backend use the reference.
std::unique_ptr<CudaBackend> make_checked_backend(const std::shared_ptr<const Platform>& platform, at::ScalarType type);

}  // namespace graft::ops::cuda
