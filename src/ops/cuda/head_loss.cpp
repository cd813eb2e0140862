// The head and its loss on a GPU. It takes some rows at a time, and turns their logits into the logits' gradient in
// place, so the gradients are formed in the forward pass.
#include <ATen/ops/constant_pad_nd.h>

#include "ops/autograd.h"
#include "ops/cuda/backend.h"
#include "ops/cuda/views.h"

namespace graft::ops::cuda {
namespace {

// In fp16, a large vocabulary's probabilities would underflow. A power of two changes no other rounding.
constexpr float kLogitGradientScale = 1024;

constexpr int64_t kAlignedLogits = 8;
constexpr float kPaddingLogit = -60000;  // Its probability is zero, and fp16 still holds it.

// Ranks must split the rows alike even if their shards differ in size, so they all assume rows of this length.
constexpr int64_t kShardRowBytes = 512 * 1024;

// Turns each rank's log Σ exp and label logit into those of the whole vocabulary.
void combine_shards(const parallel::Group& shards, const Tensor& log_sums, const Tensor& chosen) {
  const Tensor peaks = log_sums.clone();
  shards.all_reduce_max(peaks);
  const Tensor sums = at::cat({(log_sums - peaks).exp_(), chosen}).view({2, -1});
  shards.all_reduce(sums);
  log_sums.copy_(sums[0].log_().add_(peaks));
  chosen.copy_(sums[1]);
}

}  // namespace

TokenLosses CudaBackend::head_loss(const Tensor& x, const Weight& head, const Tensor& labels,
                                   const HeadLoss& loss) const {
  if (!has(Operation::kHeadLoss)) return Backend::head_loss(x, head, labels, loss);
  const Tensor in = data_of(x);
  const int64_t tokens = in.size(0);
  // cuBLAS's fast kernels need aligned rows of logits, and GPT-2 has 50,257. A soft cap would raise the padding's.
  const int64_t padding = loss.cap == 0 ? kernels::round_up(head.out, kAlignedLogits) - head.out : 0;
  Tensor matrix = matrix_of(head, in.scalar_type());
  Tensor targets = plain(labels);
  if (padding > 0) {
    matrix = at::constant_pad_nd(matrix, {0, 0, 0, padding});
    targets = targets.masked_fill(targets.ge(head.out), -1);  // These belong to another rank's shard.
  }
  const Tensor d_x = needs_gradient(x) ? same_shape(in) : Tensor();
  const Tensor d_head = needs_gradient(head.values) ? in.new_zeros({head.out, head.in}, at::kFloat) : Tensor();
  const Tensor figures = in.new_empty({2, tokens}, at::kFloat);

  // With token weights w and logit gradients g, d_head is Σ_t g_t (w_t x_t)ᵀ.
  const Tensor weights = loss.weights.defined() ? loss.weights.unsqueeze(1) : Tensor();
  const Tensor weighted_in = weights.defined() && d_head.defined() ? (in * weights).type_as(in) : in;

  const int64_t row_bytes = loss.shards != nullptr ? kShardRowBytes : matrix.size(0) * in.element_size();
  const int64_t most_rows = std::max<int64_t>(scratch_.bytes / row_bytes, 1);
  const int64_t chunks = kernels::ceil_div(tokens, most_rows);
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const auto own = [&](const Tensor& all) {
      return all.slice(0, tokens * chunk / chunks, tokens * (chunk + 1) / chunks);
    };
    const Tensor logits = own(in).mm(matrix.t());
    if (padding > 0) logits.slice(1, head.out).fill_(kPaddingLogit);
    const Tensor log_sums = own(figures[0]), chosen = own(figures[1]);
    const gpu::CrossEntropy work{shape_of(logits),
                                 address(logits),
                                 address_as<int64_t>(own(targets)),
                                 static_cast<float>(loss.cap),
                                 floats(log_sums),
                                 floats(chosen),
                                 kLogitGradientScale};
    launch(&gpu::Kernels::log_sums, work);
    if (loss.shards != nullptr) combine_shards(*loss.shards, log_sums, chosen);
    if (!d_x.defined() && !d_head.defined()) continue;
    launch(&gpu::Kernels::logit_gradients, work);
    if (d_x.defined()) own(d_x).addmm_(logits, matrix, /*beta=*/0, /*alpha=*/1 / kLogitGradientScale);
    if (d_head.defined()) add_product(d_head, logits.slice(1, 0, head.out).t(), own(weighted_in));
  }

  if (weights.defined() && d_x.defined()) d_x.mul_(weights);

  const auto backward = [d_x, d_head, transposed = head.transposed](const Tensor& d_loss) {
    const Tensor factor = d_loss.reshape({1});  // Without a dimension, it would be rounded to the type of d_x first.
    if (d_x.defined()) d_x.mul_(factor);
    if (d_head.defined()) d_head.mul_(factor / kLogitGradientScale);
    return std::vector{d_x, transposed && d_head.defined() ? d_head.t() : d_head};
  };
  TokenLosses result = TokenLosses::of(figures[0] - figures[1], loss);
  result.sum = differentiable(result.sum, {x, head.values}, backward);
  return result;
}

}  // namespace graft::ops::cuda
