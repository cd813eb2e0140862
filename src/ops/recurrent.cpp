// The reference implementations of the operations that carry a state along each row. Each takes all of a batch's rows
// at once, because a GPU runs them too.
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/linalg_solve_triangular.h>

#include <cmath>
#include <limits>
#include <numeric>

#include "ops/autograd.h"
#include "ops/upload.h"

namespace graft::ops {
namespace {

constexpr int64_t kScanChunk = 64;

Tensor on_device_of(const Tensor& like, const std::vector<int64_t>& indices) {
  return upload(at::tensor(indices), like.device());
}

// The states that some segments start from, f32 [segments, values]. `slots` is undefined in training.
Tensor starting_states(const Recurrence& recurrence, const Tensor& slots, int64_t values, const Tensor& like) {
  if (slots.defined()) return recurrence.states.index_select(0, slots);
  return at::zeros({std::ssize(recurrence.segments), values}, like.options().dtype(at::kFloat));
}

// Cuts the segments into chunks of one length, and orders those so that a scan takes all the segments at once: every
// segment's first chunk, then the second of those that have one, and so on. The longest segments come first, so those
// that remain are always the first few. A segment's last chunk is padded.
struct Chunks {
  Chunks(const Recurrence& recurrence, const Tensor& like) {
    const std::vector<Segment>& segments = recurrence.segments;
    std::vector<size_t> order(segments.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return segments[i].length; });
    const int64_t longest = segments[order[0]].length, tokens = like.size(0);
    length = std::min(kScanChunk, longest);
    std::vector<int64_t> token_of_place, place_of_token(tokens), slot_list;
    for (int64_t first = 0; first < longest; first += length) {
      int64_t& count = counts.emplace_back();
      for (; count < std::ssize(order) && segments[order[count]].length > first; ++count) {
        const Segment& segment = segments[order[count]];
        for (int64_t i = first; i < first + length; ++i) {
          if (i < segment.length) place_of_token[segment.begin + i] = std::ssize(token_of_place);
          token_of_place.push_back(i < segment.length ? segment.begin + i : tokens);
        }
      }
    }
    sources = on_device_of(like, token_of_place);
    places = on_device_of(like, place_of_token);
    if (!recurrence.states.defined()) return;
    slot_list.reserve(order.size());
    for (const size_t i : order) slot_list.push_back(recurrence.slots[i]);
    slots = on_device_of(like, slot_list);
  }

  // Turns [tokens, heads, size] into [chunks, heads, length, size]. The padding is zeros, which leave a state as it is.
  Tensor of(const Tensor& x) const {
    return at::constant_pad_nd(x, {0, 0, 0, 0, 0, 1})
        .index_select(0, sources)
        .unflatten(0, {-1, length})
        .transpose(1, 2);
  }
  // The reverse, with the heads side by side.
  Tensor joined(const Tensor& x) const { return x.transpose(1, 2).flatten(2).flatten(0, 1).index_select(0, places); }

  int64_t length = 0;
  std::vector<int64_t> counts;  // How many segments have a first chunk, a second, and so on.
  Tensor sources, places;       // Each place's token, and each token's place.
  Tensor slots;                 // The segments', in their new order.
};

Tensor unit_heads(const Tensor& x) { return x * (x.square().sum(-1, true) + kernels::kHeadLengthEpsilon).rsqrt(); }

// Each of these is [tokens, value heads, size]. The size of g and of beta is 1.
struct HeadInputs {
  Tensor q, k, v, g, beta;
};

// Takes a chunk of tokens at once. With G the running sum of g, and D_ij = exp(G_i - G_j) for j <= i and 0 otherwise:
//   O = diag(e^G) Q S + (Q Kᵀ ⊙ D) U
//   S ← e^G_last S + Kᵀ diag(e^(G_last - G)) U
// Without a β, U is V. With one, it is the delta rule's:
//   (I + strictly_lower(diag(β) K Kᵀ ⊙ D)) U = diag(β) V - diag(β e^G) K S
// Only S and U must be computed in order, so the number of operations depends only on the longest segment. Returns
// [tokens, value heads × value size].
Tensor scan_in_chunks(const HeadInputs& inputs, const Recurrence& recurrence) {
  const Chunks chunks(recurrence, inputs.v);
  const Tensor q = chunks.of(inputs.q), k = chunks.of(inputs.k), sums = chunks.of(inputs.g).cumsum(2);
  const Tensor later = at::ones({chunks.length, chunks.length}, q.options().dtype(at::kBool)).triu(1);
  const Tensor decay = (sums - sums.mT()).masked_fill(later, -std::numeric_limits<float>::infinity()).exp();
  Tensor u_without_state = chunks.of(inputs.v), u_from_state;
  if (inputs.beta.defined()) {
    const Tensor beta = chunks.of(inputs.beta);
    const Tensor identity = at::eye(chunks.length, q.options());
    const Tensor system = (beta * k.matmul(k.mT()) * decay).tril(-1) + identity;
    const Tensor inverse = at::linalg_solve_triangular(system, identity, /*upper=*/false) * beta.mT();
    u_without_state = inverse.matmul(u_without_state);
    u_from_state = (inverse * sums.exp().mT()).matmul(k);
  }
  const Tensor last = sums.slice(2, -1);
  const auto in_order = [&](const Tensor& x) { return x.split_with_sizes(chunks.counts); };
  const auto fading = in_order(last.exp()), faded_keys = in_order((k * (last - sums).exp()).mT());
  const auto corrections = u_from_state.defined() ? in_order(u_from_state) : std::vector<Tensor>();
  std::vector<Tensor> u = in_order(u_without_state), starts;

  const std::array shape = {chunks.counts[0], k.size(1), k.size(3), inputs.v.size(2)};
  Tensor state = starting_states(recurrence, chunks.slots, shape[1] * shape[2] * shape[3], q).view(shape);
  for (size_t i = 0; i < u.size(); ++i) {
    starts.push_back(state.narrow(0, 0, chunks.counts[i]));
    if (!corrections.empty()) u[i] = u[i] - corrections[i].matmul(starts[i]);
    state = fading[i] * starts[i] + faded_keys[i].matmul(u[i]);
    const int64_t remaining = i + 1 < u.size() ? chunks.counts[i + 1] : 0;
    if (chunks.slots.defined() && remaining < chunks.counts[i])
      recurrence.states.index_copy_(0, chunks.slots.slice(0, remaining, chunks.counts[i]),
                                    state.slice(0, remaining).flatten(1));
  }
  return chunks.joined(sums.exp() * q.matmul(at::cat(starts)) + (q.matmul(k.mT()) * decay).matmul(at::cat(u)));
}

Tensor heads_of(const Tensor& x, int64_t size) { return x.unflatten(1, {-1, size}); }

Tensor for_value_heads(const Tensor& keys, const RecurrentHeads& heads) {
  return heads_of(keys, heads.key_size).repeat_interleave(heads.value / heads.key, 1);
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

// Each segment's history is put in front of its tokens, so that one sum over the taps serves the whole batch.
Activation Backend::causal_convolution(const Tensor& x, const Tensor& weight, const Recurrence& recurrence) const {
  const auto taps = weight.squeeze(1).unbind(1);
  const int64_t earlier = std::ssize(taps) - 1;
  // `sources` are rows of x and then of the histories. The other two are places in the list that `sources` makes.
  std::vector<int64_t> sources, first_inputs, last_inputs;
  for (int64_t history = x.size(0); const Segment& segment : recurrence.segments) {
    for (int64_t i = 0; i < segment.length; ++i) first_inputs.push_back(std::ssize(sources) + i);
    for (int64_t i = 0; i < earlier; ++i) sources.push_back(history++);
    for (int64_t i = 0; i < segment.length; ++i) sources.push_back(segment.begin + i);
    for (int64_t i = earlier; i > 0; --i) last_inputs.push_back(std::ssize(sources) - i);
  }
  const Tensor slots = recurrence.states.defined() ? on_device_of(x, recurrence.slots) : Tensor();
  const Tensor histories = starting_states(recurrence, slots, earlier * x.size(1), x);
  const Tensor inputs =
      at::cat({x.to(at::kFloat), histories.view({-1, x.size(1)})}).index_select(0, on_device_of(x, sources));
  if (slots.defined())
    recurrence.states.index_copy_(0, slots, inputs.index_select(0, on_device_of(x, last_inputs)).view_as(histories));
  const int64_t places = inputs.size(0) - earlier;
  Tensor sum = inputs.narrow(0, 0, places) * taps[0];
  for (int64_t j = 1; j <= earlier; ++j) sum = sum.addcmul(inputs.narrow(0, j, places), taps[j]);
  return sum.index_select(0, on_device_of(x, first_inputs)).type_as(x);
}

Tensor Backend::delta_rule(const Activation& qkv, const Tensor& log_decay, const Tensor& beta,
                           const RecurrentHeads& heads, const Recurrence& recurrence) const {
  const auto scan = [heads, recurrence](const std::vector<Tensor>& in) {
    const auto parts =
        in[0].to(at::kFloat).split_with_sizes({heads.key_width(), heads.key_width(), heads.value_width()}, 1);
    const HeadInputs inputs{
        .q = unit_heads(for_value_heads(parts[0], heads)) / std::sqrt(static_cast<double>(heads.key_size)),
        .k = unit_heads(for_value_heads(parts[1], heads)),
        .v = heads_of(parts[2], heads.value_size),
        .g = heads_of(in[1], 1),
        .beta = heads_of(in[2], 1)};
    return scan_in_chunks(inputs, recurrence).type_as(in[0]);
  };
  return with_graph_in_backward(scan, qkv, {log_decay, beta});
}

Tensor Backend::state_space(const Activation& x_b_c, const Tensor& log_decay, const Tensor& step, const Tensor& skip,
                            const RecurrentHeads& heads, const Recurrence& recurrence) const {
  const auto scan = [heads, recurrence](const std::vector<Tensor>& in) {
    const auto parts =
        in[0].to(at::kFloat).split_with_sizes({heads.value_width(), heads.key_width(), heads.key_width()}, 1);
    const Tensor x = heads_of(parts[0], heads.value_size);
    const HeadInputs inputs{.q = for_value_heads(parts[2], heads),
                            .k = for_value_heads(parts[1], heads),
                            .v = x * heads_of(in[2], 1),
                            .g = heads_of(in[1], 1)};
    return (scan_in_chunks(inputs, recurrence) + (x * in[3].view({-1, 1})).flatten(1)).type_as(in[0]);
  };
  return with_graph_in_backward(scan, x_b_c, {log_decay, step, skip});
}

}  // namespace graft::ops
