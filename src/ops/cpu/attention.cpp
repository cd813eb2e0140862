#include "kernels/cpu/attention.h"

#include "ops/autograd.h"
#include "ops/cpu/backend.h"
#include "ops/cpu/views.h"

namespace graft::ops {
namespace {

struct Unpacked {
  cpu::Matrix q, k, v;
};

// K and V are the last columns both of packed Q, K, V and of a cache.
Unpacked unpack(const Heads& heads, const Tensor& qkv, const Tensor& keys_values) {
  const cpu::Matrix both = view(keys_values);
  const int64_t width = heads.key_width();
  return {view(qkv).slice_columns(0, heads.query_width()), both.slice_columns(both.columns - 2 * width, width),
          both.slice_columns(both.columns - width, width)};
}

cpu::Attention describe(const Attention& attention, const Unpacked& in) {
  return {in.q, in.k, in.v, attention.heads, attention.segments, static_cast<float>(attention.scale), view(attention.dropout)};
}

}  // namespace

Tensor CpuBackend::attention(const Tensor& qkv, const Attention& attention, const Tensor& cache) const {
  TORCH_INTERNAL_ASSERT(!(cache.defined() && needs_gradient(qkv)));
  const Heads& heads = attention.heads;
  const Tensor out = empty({qkv.size(0), heads.query_width()});
  const Tensor log_sums = empty({qkv.size(0), heads.query});
  cpu::attention_forward(context_, describe(attention, unpack(heads, qkv, cache.defined() ? cache : qkv)), view(out), floats(log_sums));

  return differentiable(out, {qkv}, [this, in = data_of(qkv), attention, out, log_sums](const Tensor& d_out) {
    const Tensor d_in = empty(in.sizes());
    const auto [d_q, d_k, d_v] = unpack(attention.heads, d_in, d_in);
    cpu::attention_backward(context_, describe(attention, unpack(attention.heads, in, in)), view(out), floats(log_sums),
                            {view(d_out.contiguous()), d_q, d_k, d_v});
    return std::vector{d_in};
  });
}

}  // namespace graft::ops
