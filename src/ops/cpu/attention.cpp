// CpuBackend's attention for training: the forward and backward kernels, joined for autograd.
#include "kernels/cpu/attention.h"

#include "ops/autograd.h"
#include "ops/cpu/backend.h"
#include "ops/cpu/views.h"

namespace graft::ops {
namespace {

cpu::Matrix queries(const Heads& heads, const Tensor& qkv) { return view(qkv).slice_columns(0, heads.query_width()); }

cpu::Matrix keys_values(const Heads& heads, const Tensor& qkv) {
  return view(qkv).slice_columns(heads.query_width(), 2 * heads.key_width());
}

cpu::Attention describe(const Attention& attention, const ArithmeticOfProducts& arithmetic, const Tensor& qkv,
                        const Tensor& earlier) {
  return {.q = queries(attention.heads, qkv),
          .kv = {keys_values(attention.heads, qkv), view(earlier)},
          .heads = attention.heads,
          .segments = attention.segments,
          .scale = static_cast<float>(attention.scale),
          .dropout = view(attention.dropout),
          .window = attention.window,
          .cap = static_cast<float>(attention.cap),
          .of_scores = arithmetic.attention_scores,
          .of_sums = arithmetic.attention_sums};
}

}  // namespace

Tensor CpuBackend::attention(const Tensor& qkv, const Attention& attention, const Tensor& earlier) const {
  const Tensor out = empty({qkv.size(0), attention.heads.query_width()});
  const Tensor log_sums = empty({qkv.size(0), attention.heads.query});
  cpu::attention_forward(context_, describe(attention, arithmetic_, qkv, earlier), view(out), floats(log_sums));

  const auto backward = [this, in = data_of(qkv), before = data_of(earlier), attention, out,
                         log_sums](const Tensor& d_out) {
    const Tensor d_in = empty(in.sizes());
    // This gradient outlives the backward pass, so it doesn't come from the arena.
    const Tensor d_before = before.defined() ? at::empty(before.sizes(), at::kFloat) : Tensor();
    cpu::attention_backward(context_, describe(attention, arithmetic_, in, before), view(out), floats(log_sums),
                            {view(d_out.contiguous()),
                             queries(attention.heads, d_in),
                             {keys_values(attention.heads, d_in), view(d_before)}});
    return std::vector{d_in, d_before};
  };
  return differentiable(out, {qkv, earlier}, backward);
}

}  // namespace graft::ops
