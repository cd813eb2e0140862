// The reference implementations of the operations that carry a state along each row.
#include <ATen/ops/eye.h>
#include <ATen/ops/linalg_solve_triangular.h>

#include <cmath>
#include <limits>

#include "ops/autograd.h"

namespace graft::ops {
namespace {

constexpr int64_t kDeltaChunk = 64;

// The state that a segment starts from, in this shape. When decoding, it is a view of the sequence's slot.
Tensor starting_state(const Recurrence& recurrence, size_t segment, at::IntArrayRef shape, const Tensor& like) {
  if (recurrence.states.defined()) return recurrence.states[recurrence.slots[segment]].view(shape);
  return at::zeros(shape, like.options().dtype(at::kFloat));
}

Tensor unit_heads(const Tensor& x) { return x * (x.square().sum(-1, true) + kernels::kHeadLengthEpsilon).rsqrt(); }

// Takes one chunk of tokens at once. With G the running sum of g, and D_ij = exp(G_i - G_j) for j <= i and 0 otherwise:
//   (I + strictly_lower(diag(β) K Kᵀ ⊙ D)) U = diag(β) (V - diag(e^G) K S)
//   O = diag(e^G) Q S + (Q Kᵀ ⊙ D) U
//   S ← e^G_last S + Kᵀ diag(e^(G_last - G)) U
// q, k and v are [heads, tokens, size], and g and beta are [heads, tokens, 1].
Tensor delta_chunk(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g, const Tensor& beta,
                   Tensor& state) {
  const int64_t tokens = q.size(1);
  const Tensor sums = g.cumsum(1);
  const Tensor later = at::ones({tokens, tokens}, q.options().dtype(at::kBool)).triu(1);
  const Tensor decay = (sums - sums.transpose(1, 2)).masked_fill(later, -std::numeric_limits<float>::infinity()).exp();
  const Tensor system = (beta * k.bmm(k.transpose(1, 2)) * decay).tril(-1) + at::eye(tokens, q.options());
  const Tensor u = at::linalg_solve_triangular(system, beta * (v - sums.exp() * k.bmm(state)), /*upper=*/false);
  Tensor out = sums.exp() * q.bmm(state) + (q.bmm(k.transpose(1, 2)) * decay).bmm(u);
  const Tensor last = sums.slice(1, -1);
  state = last.exp() * state + k.transpose(1, 2).bmm((last - sums).exp() * u);
  return out;
}

Tensor chunked_delta_rule(const Tensor& qkv, const Tensor& log_decay, const Tensor& beta, const DeltaHeads& heads,
                          const Recurrence& recurrence) {
  const auto parts =
      qkv.to(at::kFloat).split_with_sizes({heads.key_width(), heads.key_width(), heads.value_width()}, 1);
  const auto by_head = [](const Tensor& x, int64_t size) { return x.unflatten(1, {-1, size}).transpose(0, 1); };
  const auto for_value_heads = [&](const Tensor& x) {
    return unit_heads(by_head(x, heads.key_size)).repeat_interleave(heads.value / heads.key, 0);
  };
  std::vector<int64_t> lengths;
  for (const Segment& segment : recurrence.segments) {
    for (int64_t first = 0; first < segment.length; first += kDeltaChunk)
      lengths.push_back(std::min(kDeltaChunk, segment.length - first));
  }
  const auto chunks = [&](const Tensor& x) { return x.split_with_sizes(lengths, 1); };
  const auto q = chunks(for_value_heads(parts[0]) / std::sqrt(static_cast<double>(heads.key_size)));
  const auto k = chunks(for_value_heads(parts[1]));
  const auto v = chunks(by_head(parts[2], heads.value_size));
  const auto g = chunks(by_head(log_decay, 1));
  const auto b = chunks(by_head(beta, 1));

  std::vector<Tensor> outputs;
  for (size_t index = 0; index < recurrence.segments.size(); ++index) {
    const Tensor start = starting_state(recurrence, index, {heads.value, heads.key_size, heads.value_size}, qkv);
    Tensor state = start;
    for (int64_t first = 0; first < recurrence.segments[index].length; first += kDeltaChunk) {
      const size_t i = outputs.size();
      outputs.push_back(delta_chunk(q[i], k[i], v[i], g[i], b[i], state));
    }
    if (recurrence.states.defined()) start.copy_(state);
  }
  return at::cat(outputs, 1).transpose(0, 1).flatten(1).type_as(qkv).contiguous();
}

}  // namespace

Activation Backend::causal_convolution(const Tensor& x, const Tensor& weight, const Recurrence& recurrence) const {
  const auto taps = weight.squeeze(1).unbind(1);
  const int64_t earlier = std::ssize(taps) - 1;
  std::vector<Tensor> outputs;
  for (size_t index = 0; index < recurrence.segments.size(); ++index) {
    const Segment& segment = recurrence.segments[index];
    const Tensor history = starting_state(recurrence, index, {earlier, x.size(1)}, x);
    const Tensor inputs = at::cat({history, x.narrow(0, segment.begin, segment.length).to(at::kFloat)});
    Tensor sum = inputs.narrow(0, 0, segment.length) * taps[0];
    for (int64_t j = 1; j <= earlier; ++j) sum = sum + inputs.narrow(0, j, segment.length) * taps[j];
    outputs.push_back(sum);
    if (recurrence.states.defined()) history.copy_(inputs.narrow(0, segment.length, earlier));
  }
  return at::cat(outputs).type_as(x);
}

// The chunks' graph is several times the size of the inputs, so it is built only in the backward pass.
Tensor Backend::delta_rule(const Activation& qkv, const Tensor& log_decay, const Tensor& beta, const DeltaHeads& heads,
                           const Recurrence& recurrence) const {
  const Tensor out = chunked_delta_rule(data_of(qkv.value), data_of(log_decay), data_of(beta), heads, recurrence);
  const auto backward = [input = qkv.keep(), g = data_of(log_decay), b = data_of(beta), heads,
                         recurrence](const Tensor& d_out) {
    const at::AutoGradMode graph(true);
    std::vector<Tensor> leaves;
    for (const Tensor& value : {input(), g, b}) leaves.push_back(data_of(value).requires_grad_());
    chunked_delta_rule(leaves[0], leaves[1], leaves[2], heads, recurrence).backward(d_out);
    return std::vector{leaves[0].grad(), leaves[1].grad(), leaves[2].grad()};
  };
  return differentiable(out, {qkv.value, log_decay, beta}, backward);
}

}  // namespace graft::ops
