// The reference implementations of the operations that carry a state along each row.
#include <ATen/ops/eye.h>
#include <ATen/ops/linalg_solve_triangular.h>

#include <cmath>
#include <limits>

#include "ops/autograd.h"

namespace graft::ops {
namespace {

constexpr int64_t kScanChunk = 64;

// The state that a segment starts from, in this shape. When decoding, it is a view of the sequence's slot.
Tensor starting_state(const Recurrence& recurrence, size_t segment, at::IntArrayRef shape, const Tensor& like) {
  if (recurrence.states.defined()) return recurrence.states[recurrence.slots[segment]].view(shape);
  return at::zeros(shape, like.options().dtype(at::kFloat));
}

Tensor unit_heads(const Tensor& x) { return x * (x.square().sum(-1, true) + kernels::kHeadLengthEpsilon).rsqrt(); }

// Each of these is [value heads, tokens, size]. The size of g and of beta is 1.
struct HeadInputs {
  Tensor q, k, v, g, beta;
};

// Takes one chunk of tokens at once. With G the running sum of g, and D_ij = exp(G_i - G_j) for j <= i and 0 otherwise:
//   O = diag(e^G) Q S + (Q Kᵀ ⊙ D) U
//   S ← e^G_last S + Kᵀ diag(e^(G_last - G)) U
// Without a β, U is V. With one, it is the delta rule's:
//   (I + strictly_lower(diag(β) K Kᵀ ⊙ D)) U = diag(β) (V - diag(e^G) K S)
Tensor scan_chunk(const HeadInputs& chunk, Tensor& state) {
  const auto& [q, k, v, g, beta] = chunk;
  const int64_t tokens = q.size(1);
  const Tensor sums = g.cumsum(1);
  const Tensor later = at::ones({tokens, tokens}, q.options().dtype(at::kBool)).triu(1);
  const Tensor decay = (sums - sums.transpose(1, 2)).masked_fill(later, -std::numeric_limits<float>::infinity()).exp();
  Tensor u = v;
  if (beta.defined()) {
    const Tensor system = (beta * k.bmm(k.transpose(1, 2)) * decay).tril(-1) + at::eye(tokens, q.options());
    u = at::linalg_solve_triangular(system, beta * (v - sums.exp() * k.bmm(state)), /*upper=*/false);
  }
  Tensor out = sums.exp() * q.bmm(state) + (q.bmm(k.transpose(1, 2)) * decay).bmm(u);
  const Tensor last = sums.slice(1, -1);
  state = last.exp() * state + k.transpose(1, 2).bmm((last - sums).exp() * u);
  return out;
}

// Returns [value heads, tokens, value size].
Tensor scan_in_chunks(const HeadInputs& inputs, const Recurrence& recurrence) {
  std::vector<int64_t> lengths;
  for (const Segment& segment : recurrence.segments) {
    for (int64_t first = 0; first < segment.length; first += kScanChunk)
      lengths.push_back(std::min(kScanChunk, segment.length - first));
  }
  const auto chunks = [&](const Tensor& x) {
    return x.defined() ? x.split_with_sizes(lengths, 1) : std::vector<Tensor>(lengths.size());
  };
  const auto q = chunks(inputs.q), k = chunks(inputs.k), v = chunks(inputs.v);
  const auto g = chunks(inputs.g), beta = chunks(inputs.beta);

  std::vector<Tensor> outputs;
  for (size_t index = 0; index < recurrence.segments.size(); ++index) {
    const Tensor start = starting_state(recurrence, index, {k[0].size(0), k[0].size(2), v[0].size(2)}, inputs.v);
    Tensor state = start;
    for (int64_t first = 0; first < recurrence.segments[index].length; first += kScanChunk) {
      const size_t i = outputs.size();
      outputs.push_back(scan_chunk({q[i], k[i], v[i], g[i], beta[i]}, state));
    }
    if (recurrence.states.defined()) start.copy_(state);
  }
  return at::cat(outputs, 1);
}

Tensor heads_first(const Tensor& x, int64_t size) { return x.unflatten(1, {-1, size}).transpose(0, 1); }
Tensor tokens_first(const Tensor& x, const Tensor& like) {
  return x.transpose(0, 1).flatten(1).type_as(like).contiguous();
}

Tensor for_value_heads(const Tensor& keys, const RecurrentHeads& heads) {
  return heads_first(keys, heads.key_size).repeat_interleave(heads.value / heads.key, 0);
}

// Returns scan(first, others...). A scan's graph is several times the size of its inputs, so it is built only in the
// backward pass.
Tensor with_graph_in_backward(const std::function<Tensor(const std::vector<Tensor>&)>& scan, const Activation& first,
                              std::vector<Tensor> others) {
  std::vector<Tensor> inputs = {first.value};
  std::ranges::copy(others, std::back_inserter(inputs));
  std::vector<Tensor> values(inputs.size());
  std::ranges::transform(inputs, values.begin(), data_of);
  std::ranges::transform(others, others.begin(), data_of);
  return differentiable(scan(values), inputs, [scan, recipe = first.keep(), others](const Tensor& d_out) {
    const at::AutoGradMode graph(true);
    std::vector<Tensor> leaves = {data_of(recipe()).requires_grad_()};
    for (const Tensor& value : others) leaves.push_back(data_of(value).requires_grad_());
    scan(leaves).backward(d_out);
    for (Tensor& leaf : leaves) leaf = Tensor(leaf.grad());
    return leaves;
  });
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

Tensor Backend::delta_rule(const Activation& qkv, const Tensor& log_decay, const Tensor& beta,
                           const RecurrentHeads& heads, const Recurrence& recurrence) const {
  const auto scan = [heads, recurrence](const std::vector<Tensor>& in) {
    const auto parts =
        in[0].to(at::kFloat).split_with_sizes({heads.key_width(), heads.key_width(), heads.value_width()}, 1);
    const HeadInputs inputs{
        .q = unit_heads(for_value_heads(parts[0], heads)) / std::sqrt(static_cast<double>(heads.key_size)),
        .k = unit_heads(for_value_heads(parts[1], heads)),
        .v = heads_first(parts[2], heads.value_size),
        .g = heads_first(in[1], 1),
        .beta = heads_first(in[2], 1)};
    return tokens_first(scan_in_chunks(inputs, recurrence), in[0]);
  };
  return with_graph_in_backward(scan, qkv, {log_decay, beta});
}

Tensor Backend::state_space(const Activation& x_b_c, const Tensor& log_decay, const Tensor& step, const Tensor& skip,
                            const RecurrentHeads& heads, const Recurrence& recurrence) const {
  const auto scan = [heads, recurrence](const std::vector<Tensor>& in) {
    const auto parts =
        in[0].to(at::kFloat).split_with_sizes({heads.value_width(), heads.key_width(), heads.key_width()}, 1);
    const Tensor x = heads_first(parts[0], heads.value_size);
    const HeadInputs inputs{.q = for_value_heads(parts[2], heads),
                            .k = for_value_heads(parts[1], heads),
                            .v = x * heads_first(in[2], 1),
                            .g = heads_first(in[1], 1)};
    return tokens_first(scan_in_chunks(inputs, recurrence) + x * in[3].view({-1, 1, 1}), in[0]);
  };
  return with_graph_in_backward(scan, x_b_c, {log_decay, step, skip});
}

}  // namespace graft::ops
