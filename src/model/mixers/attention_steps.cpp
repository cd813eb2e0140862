#include "model/mixers/attention_steps.h"

#include "ops/autograd.h"

namespace graft::model {
namespace {

// Does this batch's part of computing a SharedPrefix, which may replace `qkv`. Returns the prefix's keys and values if
// they lie outside the batch.
Tensor share_prefix(const SharedPrefix& prefix, const std::string& stage, int64_t query_width, Tensor& qkv) {
  const auto prefix_of = [length = prefix.length, query_width](const Tensor& packed) {
    return packed.slice(0, 0, length).slice(1, query_width);
  };
  switch (prefix.role) {
    case SharedPrefix::Role::kFirst:
      if (!prefix.keys_values->contains(stage))  // A stage that is being recomputed has stored them already.
        prefix.keys_values->emplace(stage, prefix_of(data_of(qkv)).clone().requires_grad_());
      break;
    case SharedPrefix::Role::kMiddle:
      return prefix.keys_values->at(stage);
    case SharedPrefix::Role::kLast:
      qkv = ops::differentiable(
          qkv, {qkv}, [prefix_of, accumulated = prefix.keys_values->at(stage).grad()](const Tensor& d_qkv) {
            prefix_of(d_qkv).add_(accumulated);  // This is safe in place: attention made d_qkv for this node alone.
            return std::vector{d_qkv};
          });
      break;
    case SharedPrefix::Role::kNone:
      break;
  }
  return {};
}

}  // namespace

Tensor pairs_to_halves(const Tensor& x) { return x.unflatten(-1, {x.size(-1) / 2, 2}).transpose(-1, -2).flatten(-2); }

Tensor with_grown_queries(const Pass& pass, const AttentionConfig& config, const kernels::Heads& heads,
                          const Tensor& qkv) {
  if (config.query_growth == 0 || !config.rope) return qkv;
  const int64_t original = config.rope->original_positions;
  // No position reaches the number of the batch's tokens plus those that come before a segment.
  const int64_t earlier = std::ranges::max(pass.batch.segments, {}, &ops::Segment::earlier_length).earlier_length;
  if (earlier + qkv.size(0) <= original) return qkv;
  const Tensor factors = pass.batch.positions.floor_divide(original).to(at::kFloat).log1p() * config.query_growth + 1;
  const auto parts = qkv.split_with_sizes({heads.query_width(), qkv.size(1) - heads.query_width()}, 1);
  return at::cat({(parts[0] * factors.unsqueeze(1)).type_as(qkv), parts[1]}, 1);
}

ops::Attention describe_attention(const MixerCall& call, const AttentionConfig& config, const kernels::Heads& heads) {
  const Pass& pass = call.pass;
  ops::Dropout dropout = pass.dropout(call.stage_name + ".attention", pass.config.dropout.attention);
  // Each head takes the next site, so a head's mask doesn't depend on the rank that has it.
  dropout.site += static_cast<uint32_t>(pass.group.rank() * heads.query);
  return {.heads = heads,
          .segments = pass.batch.segments,
          .scale = config.scale * config.key_scale,
          .dropout = dropout,
          .window = config.window,
          .cap = config.score_cap,
          .bounds = pass.batch.bounds};
}

Tensor attend_without_cache(const MixerCall& call, const ops::Attention& attention, Tensor qkv) {
  const Tensor earlier = share_prefix(call.pass.batch.prefix, call.stage_name, attention.heads.query_width(), qkv);
  return call.pass.backend.attention(qkv, attention, earlier);
}

}  // namespace graft::model
