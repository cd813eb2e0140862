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
          .of_sums = arithmetic.attention_sums,
          .sinks = floats(attention.sinks)};
}

// A sink has no value, so it only takes its probability away from the others: d_sink = -Σ_t p_t (d_out_t · out_t).
Tensor sinks_gradient(const Attention& attention, const Tensor& out, const Tensor& d_out, const Tensor& log_sums) {
  const Tensor along = (out * d_out).unflatten(1, {attention.heads.query, -1}).sum(2);
  return ((data_of(attention.sinks) - log_sums).exp() * along).sum(0).neg();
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
    const bool sinks_train = attention.sinks.defined() && attention.sinks.requires_grad();
    return std::vector{d_in, d_before, sinks_train ? sinks_gradient(attention, out, d_out, log_sums) : Tensor()};
  };
  return differentiable(out, {qkv, earlier, attention.sinks}, backward);
}

}  // namespace graft::ops
