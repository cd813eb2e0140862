// CudaBackend's attention: flash attention for training and prefill, and our own paged kernel for decoding.
#include "ops/autograd.h"
#include "ops/cuda/backend.h"
#include "ops/cuda/views.h"
#include "ops/flash_limits.h"

namespace graft::ops::cuda {
namespace {

using kernels::kPageTokens;

// Views `count` heads of a matrix, from head `first` on, as [tokens, heads, size].
Tensor heads_of(const Tensor& matrix, int64_t first, int64_t count, int64_t size) {
  return matrix.narrow(1, first * size, count * size).unflatten(1, {count, size});
}

Flash flash_over(const Attention& attention, const Tensor& queries, const Tensor& keys_values) {
  const auto [query, key_value, size] = attention.heads;
  Flash flash{.q = heads_of(queries, 0, query, size),
              .k = heads_of(keys_values, 0, key_value, size),
              .v = heads_of(keys_values, key_value, key_value, size),
              .scale = attention.scale,
              .window = attention.window};
  for (const Segment& segment : attention.segments) {
    flash.most_queries = std::max(flash.most_queries, segment.length);
    flash.most_keys = std::max(flash.most_keys, segment.earlier_length + segment.length);
  }
  return flash;
}

// Returns the segments' cumulative lengths, which flash attention calls cu_seqlens.
Tensor bounds_of(const std::vector<Segment>& segments) {
  std::vector<int32_t> bounds = {0};
  for (const Segment& segment : segments) bounds.push_back(bounds.back() + static_cast<int32_t>(segment.length));
  return at::tensor(bounds);
}

}  // namespace

// Flash attention's result, with what its backward pass needs.
struct CudaBackend::Attended {
  struct Gradients {
    Tensor queries, keys, values, sinks;
  };

  // With p the sink's share of the softmax, the sink's gradient is -Σ p (d_out · out).
  Gradients backward(const Platform& platform, const Tensor& d_flat) const {
    const Tensor d_out = plain(d_flat).view(flash.q.sizes());
    const auto [d_q, d_k, d_v] = platform.attend_backward(flash, result, d_out);
    if (!sinks_train) return {d_q, d_k, d_v};
    const Tensor shares = (sinks - result.log_sums).exp_();
    return {d_q, d_k, d_v, ((d_out.to(at::kFloat) * result.out).sum(2).t() * shares).sum(1).neg_()};
  }

  Flash flash;
  Flash::Result result;
  Tensor sinks;  // [heads, 1]. It may be undefined.
  bool sinks_train = false;
};

bool CudaBackend::flash_takes(const Tensor& qkv, const Attention& attention) const {
  return has(Operation::kAttention) && qkv.scalar_type() != at::kFloat && qkv.size(0) > 0 &&
         (!attention.sinks.defined() || platform_->has_flash) &&
         flash_supports(attention.heads.size, attention.cap, attention.dropout.probability);
}

bool CudaBackend::flash_trains(const Tensor& qkv, const Attention& attention) const {
  return flash_takes(qkv, attention) && std::ranges::none_of(attention.segments, &Segment::earlier_length);
}

// A sink only adds to the softmax's denominator. So it scales the output, and the backward pass is the usual one, given
// that output and the log of that denominator.
CudaBackend::Attended CudaBackend::attend(const Tensor& qkv, const Attention& attention) const {
  Flash flash = flash_over(attention, qkv, qkv.slice(1, attention.heads.query_width()));
  flash.query_bounds = attention.bounds.defined() ? attention.bounds : upload(bounds_of(attention.segments));
  flash.key_bounds = flash.query_bounds;
  Flash::Result result = platform_->attend(flash);
  if (!attention.sinks.defined()) return {flash, result};
  const Tensor sinks = data_of(attention.sinks).unsqueeze(1);
  result.out.mul_((result.log_sums - sinks).sigmoid_().t().unsqueeze(2));
  result.log_sums = result.log_sums.logaddexp(sinks).contiguous();
  return {flash, result, sinks, needs_gradient(attention.sinks)};
}

Tensor CudaBackend::attention(const Tensor& qkv, const Attention& attention, const Tensor& earlier) const {
  if (!flash_trains(qkv, attention)) return Backend::attention(qkv, attention, earlier);
  const Attended attended = attend(plain(qkv), attention);
  return differentiable(attended.result.out.flatten(1), {qkv, attention.sinks}, [this, attended](const Tensor& d_out) {
    const auto [d_q, d_k, d_v, d_sinks] = attended.backward(*platform_, d_out);
    return std::vector{at::cat({d_q, d_k, d_v}, 1).flatten(1), d_sinks};
  });
}

// One kernel runs before flash attention, and one after its backward pass, which also joins its three gradients.
Tensor CudaBackend::rotary_attention(Tensor qkv, const Rotation& rotation, const Attention& attention) const {
  const Norm query = rotation.query_norm.value_or(Norm()), key = rotation.key_norm.value_or(Norm());
  const auto is_plain = [&](const Norm& norm) {
    return norm.kind == kernels::NormKind::kRms && !norm.bias.defined() && !needs_gradient(norm.gain) &&
           norm.epsilon == query.epsilon;
  };
  if (!has(Operation::kRotaryAttention) || !flash_trains(qkv, attention) || !is_plain(query) || !is_plain(key))
    return Backend::rotary_attention(std::move(qkv), rotation, attention);

  const Heads& heads = attention.heads;
  const auto rotate = [this, heads, angles = plain(rotation.rope_table), query_gain = plain(query.gain),
                       key_gain = plain(key.gain), epsilon = static_cast<float>(query.epsilon), options = qkv.options(),
                       tokens = qkv.size(0)](const Tensor& x, const Attended::Gradients& d) {
    Tensor result = at::empty({tokens, heads.packed_width()}, options);
    launch(&gpu::Kernels::rotate_heads, gpu::RotateHeads{.norm = {.shape = shape_of(result.view({-1, heads.size})),
                                                                  .x = address(x),
                                                                  .epsilon = epsilon,
                                                                  .gain = floats(query_gain),
                                                                  .query_heads = static_cast<int>(heads.query),
                                                                  .key_heads = static_cast<int>(heads.key_value),
                                                                  .key_gain = floats(key_gain)},
                                                         .rope_table = floats(angles),
                                                         .half = static_cast<int>(angles.size(1) / 2),
                                                         .result = address(result),
                                                         .d_queries = address(d.queries),
                                                         .d_keys = address(d.keys),
                                                         .d_values = address(d.values)});
    return result;
  };
  const Tensor in = plain(qkv);
  const Attended attended = attend(rotate(in, {}), attention);
  // Only a norm needs its input in the backward pass.
  const auto backward = [this, attended, rotate, kept = query.gain.defined() ? in : Tensor()](const Tensor& d_out) {
    const auto [d_q, d_k, d_v, d_sinks] = attended.backward(*platform_, d_out);
    return std::vector{rotate(kept, {plain(d_q), plain(d_k), plain(d_v)}), d_sinks};
  };
  return differentiable(attended.result.out.flatten(1), {qkv, attention.sinks}, backward);
}

// Flash attention's paged cache needs longer pages than ours, so it gets a contiguous copy of the pages that these
// segments use.
void CudaBackend::attend_to_prompts(const Tensor& qkv, const Attention& attention, const Tensor& cache,
                                    const Tensor& table, const Tensor& out) const {
  std::vector<int32_t> tokens, entries, key_bounds = {0}, key_counts;
  for (const Segment& segment : attention.segments) {
    const int64_t keys = segment.earlier_length + segment.length;
    for (int64_t i = 0; i < segment.length; ++i) tokens.push_back(static_cast<int32_t>(segment.begin + i));
    for (int64_t i = 0; i * kPageTokens < keys; ++i) entries.push_back(static_cast<int32_t>(segment.earlier_begin + i));
    key_bounds.push_back(static_cast<int32_t>(std::ssize(entries) * kPageTokens));
    key_counts.push_back(static_cast<int32_t>(keys));
  }
  const std::vector<Tensor> lists =
      upload(at::cat({at::tensor(tokens), at::tensor(entries), bounds_of(attention.segments), at::tensor(key_bounds),
                      at::tensor(key_counts)}))
          .split_with_sizes({std::ssize(tokens), std::ssize(entries), std::ssize(key_bounds), std::ssize(key_bounds),
                             std::ssize(key_counts)});
  const Tensor rows = lists[0].to(at::kLong);
  const Tensor pages = cache.unflatten(0, {-1, kPageTokens}).index_select(0, table.index_select(0, lists[1]));
  Flash flash = flash_over(attention, qkv.slice(1, 0, out.size(1)).index_select(0, rows), pages.flatten(0, 1));
  flash.query_bounds = lists[2];
  flash.key_bounds = lists[3];
  flash.key_counts = lists[4];
  out.index_copy_(0, rows, platform_->attend(flash).out.flatten(1));
}

Tensor CudaBackend::paged_attention(const Tensor& qkv, const Attention& attention, const Tensor& cache,
                                    const Pages& pages) const {
  const Heads& heads = attention.heads;
  if (!has(Operation::kPagedAttention)) return Backend::paged_attention(qkv, attention, cache, pages);
  if (heads.size > gpu::DecodeAttention::kLargestHead || attention.sinks.defined() || attention.values_are_keys)
    return batched_paged_attention(qkv, attention, cache, pages);
  const Tensor in = plain(qkv);
  cache.index_copy_(0, pages.rows, in.slice(1, heads.query_width()));

  Attention prompts{.heads = heads, .scale = attention.scale, .window = attention.window};
  std::vector<gpu::Query> queries;
  for (const Segment& segment : attention.segments) {
    if (segment.length > 1 && flash_takes(in, attention)) {
      prompts.segments.push_back(segment);
      continue;
    }
    for (int64_t i = 0; i < segment.length; ++i) {
      queries.push_back({static_cast<int>(segment.begin + i), static_cast<int>(segment.earlier_begin),
                         static_cast<int>(segment.earlier_length + i + 1)});
    }
  }
  Tensor out = in.new_empty({in.size(0), heads.query_width()});
  if (!prompts.segments.empty()) attend_to_prompts(in, prompts, cache, pages.table, out);
  const Tensor workspace =
      in.new_empty({gpu::DecodeAttention::workspace_floats(heads, std::ssize(queries))}, at::kFloat);
  launch(&gpu::Kernels::decode_attention,
         gpu::DecodeAttention{.type = type_of(in),
                              .heads = heads,
                              .scale = static_cast<float>(attention.scale),
                              .cap = static_cast<float>(attention.cap),
                              .window = static_cast<int>(attention.window),
                              .qkv = address(in),
                              .cache = address(cache),
                              .table = address_as<int64_t>(pages.table),
                              .workspace = floats(workspace),
                              .out = address(out)},
         queries);
  return out;
}

}  // namespace graft::ops::cuda
