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

cpu::Attention describe(const Attention& attention, const Tensor& qkv, const Tensor& earlier) {
  const Heads& heads = attention.heads;
  return {queries(heads, qkv), {keys_values(heads, qkv), view(earlier)}, heads,
          attention.segments,  static_cast<float>(attention.scale),      view(attention.dropout),
          attention.window,    static_cast<float>(attention.cap)};
}

}  // namespace

Tensor CpuBackend::attention(const Tensor& qkv, const Attention& attention, const Tensor& earlier) const {
  const Tensor out = empty({qkv.size(0), attention.heads.query_width()});
  const Tensor log_sums = empty({qkv.size(0), attention.heads.query});
  cpu::attention_forward(context_, describe(attention, qkv, earlier), view(out), floats(log_sums));

  const auto backward = [this, in = data_of(qkv), before = data_of(earlier), attention, out,
                         log_sums](const Tensor& d_out) {
    const Tensor d_in = empty(in.sizes());
    const Tensor d_before =
        before.defined() ? at::empty(before.sizes(), at::kFloat) : Tensor();  // It outlives the pass.
    cpu::attention_backward(context_, describe(attention, in, before), view(out), floats(log_sums),
                            {view(d_out.contiguous()),
                             queries(attention.heads, d_in),
                             {keys_values(attention.heads, d_in), view(d_before)}});
    return std::vector{d_in, d_before};
  };
  return differentiable(out, {qkv, earlier}, backward);
}

}  // namespace graft::ops
