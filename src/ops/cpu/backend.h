// The backend that runs the operations with Graft's own CPU kernels.
#pragma once

#include <memory>

#include "kernels/cpu/stored.h"
#include "ops/backend.h"
#include "ops/cpu/precision.h"

namespace graft::ops {

// Runs the Highway kernels on ATen's threads. The backend must outlive every autograd graph that it helped to build.
class CpuBackend : public Backend {
 public:
  explicit CpuBackend(Precision precision);

  std::string description() const override;
  Tensor linear(const Activation& x, const std::vector<LinearPart>& parts) const override;
  Activation scale_shift(const Tensor& x, const Tensor& scale, const Tensor& shift) const override;
  Activation norm(const Tensor& x, const Norm& norm) const override;
  Activation activate(const Activation& x, kernels::Nonlinearity function, bool gated) const override;
  Activation dropout(const Activation& x, const Dropout& dropout) const override;
  Tensor add(const Tensor& a, const Tensor& b) const override;
  Tensor head_norm(const Tensor& qkv, const Heads& heads, const Norm& query, const Norm& key) const override;
  Tensor rope(const Tensor& qkv, const Heads& heads, const Tensor& rope_table) const override;
  Tensor attention(const Tensor& qkv, const Attention& attention, const Tensor& earlier) const override;
  Activation side_by_side(const std::vector<Activation>& parts) const override;
  Activation causal_convolution(const Tensor& x, const Tensor& weight, const Recurrence& recurrence) const override;
  Tensor delta_rule(const Activation& qkv, const Tensor& log_decay, const Tensor& beta, const RecurrentHeads& heads,
                    const Recurrence& recurrence) const override;
  Tensor state_space(const Activation& x_b_c, const Tensor& log_decay, const Tensor& step, const Tensor& skip,
                     const RecurrentHeads& heads, const Recurrence& recurrence) const override;
  Activation dispatch(const Activation& x, const Dispatch& dispatch) const override;
  Tensor grouped_linear(const Activation& x, const GroupedLinear& layer) const override;
  Activation scale_rows(const Activation& x, const Tensor& factors) const override;
  Tensor combine(const Tensor& x, const Dispatch& dispatch) const override;
  TokenLosses head_loss(const Tensor& x, const Weight& head, const Tensor& labels, const HeadLoss& loss) const override;
  Tensor project(const Tensor& x, std::span<const Weight* const> weights) const override;
  Tensor shrink(const Tensor& x, std::span<const PatchedRows> runs, int64_t width) const override;
  void expand(const Tensor& u, std::span<const PatchedRows> runs, const Tensor& y) const override;
  void rescale(std::span<const PatchedRows> runs, const Tensor& y) const override;
  Tensor paged_attention(const Tensor& qkv, const Attention& attention, const Tensor& cache,
                         const Pages& pages) const override;
  Tensor scratch(int64_t bytes) const override;
  PreparedBytes prepared_bytes() const override;
  Weight prepare(Weight weight, bool replaces_values) const override;
  Tensor row_squares(const Weight& weight) const override;
  Weight quantize_nf4(const Weight& weight) const override;
  Tensor sum_of_squares(const Tensor& values) const override;
  void adamw(const kernels::AdamWStep& step, const AdamWState& state) const override;

 private:
  std::vector<Tensor> linear_backward(const Tensor& d_y, const struct SavedLinear& saved) const;
  std::vector<Tensor> grouped_linear_backward(const Tensor& d_y, const Tensor& x, const Tensor& u,
                                              const GroupedLinear& layer) const;
  Tensor transposed(const Tensor& matrix) const;

  Tensor empty(at::IntArrayRef sizes) const;  // Returns an uninitialised f32 tensor whose memory is in the arena.
  kernels::cpu::Arithmetic forward_in(const Weight& weight) const {
    return weight.values.requires_grad() ? arithmetic_.trained : arithmetic_.frozen_forward;
  }
  kernels::cpu::Arithmetic backward_in(const Weight& weight) const {
    return weight.values.requires_grad() ? arithmetic_.trained : arithmetic_.frozen_backward;
  }

  ArithmeticOfProducts arithmetic_;
  std::shared_ptr<Arena> arena_;  // Each tensor in the arena holds a reference too, so it may outlive the backend.
  kernels::cpu::Context context_;
};

}  // namespace graft::ops
