// The head and its loss on the CPU.
#include "kernels/cpu/cross_entropy.h"
#include "ops/autograd.h"
#include "ops/cpu/backend.h"
#include "ops/cpu/views.h"

namespace graft::ops {

// The gradients are formed in the forward pass, while the logits exist.
TokenLosses CpuBackend::head_loss(const Tensor& x, const Weight& head, const Tensor& labels,
                                  const HeadLoss& loss) const {
  TORCH_INTERNAL_ASSERT(!head.transposed && labels.is_contiguous());
  const Tensor losses = empty({x.size(0)});
  const Tensor d_x = needs_gradient(x) ? empty(x.sizes()) : Tensor();
  const Tensor d_head = needs_gradient(head.values) ? empty(head.values.sizes()) : Tensor();
  cpu::HeadLoss work{.x = view(x),
                     .weight = stored(head),
                     .labels = labels.data_ptr<int64_t>(),
                     .forward = forward_in(head),
                     .backward = backward_in(head),
                     .of_weight_gradient = arithmetic_.weight_gradients,
                     .prepared_backward = prepared_backward(head),
                     .cap = static_cast<float>(loss.cap)};
  // With token weights w and logit gradients g, d_head is Σ_t g_t (w_t x_t)ᵀ.
  const Tensor weights = loss.weights.defined() ? loss.weights.unsqueeze(1) : Tensor();
  const Tensor weighted_x = weights.defined() && d_head.defined() ? data_of(x) * weights : Tensor();
  work.weighted_x = view(weighted_x);
  if (loss.shards != nullptr) {
    work.combine = [&](std::span<float> values, bool largest) {
      const Tensor shared = at::from_blob(values.data(), {std::ssize(values)}, at::kFloat);
      largest ? loss.shards->all_reduce_max(shared) : loss.shards->all_reduce(shared);
    };
  }
  cpu::head_loss(context_, work, floats(losses), view(d_x), view(d_head));
  if (weights.defined() && d_x.defined()) d_x.mul_(weights);

  TokenLosses result = TokenLosses::of(losses, loss);
  result.sum = differentiable(result.sum, {x, head.values}, [d_x, d_head](const Tensor& d_loss) {
    const auto factor = d_loss.item<float>();
    const auto scaled = [&](const Tensor& gradient) {
      return gradient.defined() && factor != 1 ? gradient.mul_(factor) : gradient;
    };
    return std::vector{scaled(d_x), scaled(d_head)};
  });
  return result;
}

}  // namespace graft::ops
