#include "model/mixers/latent_attention.h"

#include "model/mixers/attention_steps.h"

namespace graft::model {
namespace {

// Some of each head's outputs of a projection, under an adapter: W = gain * (base + scale * B A). Its products take and
// return [tokens, heads, size].
class HeadMatrices {
 public:
  HeadMatrices(const AdaptedProjection& projection, int64_t heads, ops::Range outputs) {
    const auto own = [&](const Tensor& whole) {
      return whole.defined() ? whole.unflatten(0, {heads, -1}).narrow(1, outputs.first, outputs.count) : whole;
    };
    base_ = own(projection.weight.dense());
    bias_ = own(projection.total_bias());
    if (!projection.low_rank) return;
    a_ = projection.low_rank->a;
    b_ = own(projection.low_rank->b) * projection.low_rank->scale;
    if (projection.has_dora()) gain_ = own(projection.low_rank->gain());
  }

  // Returns x Wᵀ + bias.
  Tensor forward(const Tensor& x) const {
    const Tensor by_head = x.transpose(0, 1);
    Tensor y = by_head.bmm(base_.type_as(x).transpose(1, 2));
    if (a_.defined()) y = y + by_head.to(at::kFloat).matmul(a_.t()).bmm(b_.transpose(1, 2));
    y = y.transpose(0, 1);
    if (gain_.defined()) y = y * gain_;
    return (bias_.defined() ? y + bias_ : y).type_as(x);
  }

  // Returns y W.
  Tensor backward(const Tensor& y) const {
    const Tensor by_head = (gain_.defined() ? (y * gain_).type_as(y) : y).transpose(0, 1);
    Tensor x = by_head.bmm(base_.type_as(y));
    if (a_.defined()) x = x + by_head.to(at::kFloat).bmm(b_).matmul(a_);
    return x.transpose(0, 1).type_as(y);
  }

 private:
  Tensor base_, bias_, a_, b_, gain_;
};

// Joins parts of [tokens, heads, *] by their last axis, pads that to `size`, and returns [tokens, heads * size].
Tensor joined_heads(std::vector<Tensor> parts, int64_t size) {
  for (const Tensor& part : parts) size -= part.size(2);
  if (size > 0) parts.push_back(parts[0].new_zeros({parts[0].size(0), parts[0].size(1), size}));
  return at::cat(parts, 2).flatten(1);
}

}  // namespace

LatentAttention::LatentAttention(BlockLoader& block, AttentionConfig config, LatentAttentionConfig latent)
    : config_(std::move(config)), latent_(std::move(latent)) {
  const int64_t hidden = block.config().hidden;
  const int64_t heads = config_.heads.query;
  if (latent_.query_rank > 0) {
    query_latent_ = {block.replicated(latent_.query_down, hidden, latent_.query_rank, config_.qkv_bias),
                     block.replicated_norm(latent_.query_norm, latent_.query_rank, latent_.norm)};
    query_latent_->down.bias_setting = config_.bias_setting;
  }
  query_ = block.column_parallel({latent_.query_up}, query_latent_ ? latent_.query_rank : hidden,
                                 {config_.heads.query_width()});
  down_ = block.replicated(latent_.down, hidden, latent_.rank + latent_.rotary_size, config_.qkv_bias);
  norm_ = block.replicated_norm(latent_.latent_norm, latent_.rank, latent_.norm);
  up_ = block.column_parallel({latent_.up}, latent_.rank, {heads * (latent_.plain_size + latent_.value_size)});
  up_.is_absorbed = true;
  out_ = block.row_parallel(config_.out, heads * latent_.value_size, config_.out_bias);
  down_.bias_setting = out_.bias_setting = config_.bias_setting;
}

Modules LatentAttention::modules() {
  Modules modules{{&norm_}, {&query_, &down_, &up_, &out_}};
  if (!query_latent_) return modules;
  modules.norms.push_back(&query_latent_->norm);
  modules.linears.push_back(&query_latent_->down);
  return modules;
}

// Every rank caches the whole latent.
MixerTraits LatentAttention::traits() const {
  return {.reads_shared_tokens = true,
          .cached_values = (latent_.rank + latent_.rotary_size) * ranks(),
          .heads = config_.heads.query};
}

MixerMemory LatentAttention::memory(const Adapter& adapter, int64_t ranks) const {
  const int64_t heads = config_.heads.query / ranks;
  const int64_t qkv = 3 * heads * padded_size();
  const int64_t unpadded_output = latent_.value_size < padded_size() ? heads * latent_.value_size : 0;
  int64_t adapters = query_latent_ ? query_latent_->down.adapter_values(adapter, ranks) : 0;
  for (const Linear* linear : {&query_, &down_, &up_, &out_}) adapters += linear->adapter_values(adapter, ranks);
  const int64_t output_and_log_sums = heads * (padded_size() + 1);
  return {.stored = latent_.query_rank + latent_.rank + qkv + output_and_log_sums + unpadded_output + adapters,
          .working = 3 * qkv};
}

LatentAttention::Inputs LatentAttention::project(const MixerCall& call, const ops::Activation& x) const {
  const Pass& pass = call.pass;
  const ops::LinearOverlap* overlap = &call.overlap.in;
  const ops::Activation source =
      query_latent_ ? query_latent_->norm(pass, query_latent_->down(pass, x, overlap).value) : x;
  const auto queries = query_(pass, source, overlap)
                           .value.unflatten(1, {-1, config_.heads.size})
                           .split_with_sizes({latent_.plain_size, latent_.rotary_size}, 2);
  const auto latent_and_key = down_(pass, x, overlap).value.split_with_sizes({latent_.rank, latent_.rotary_size}, 1);
  const auto in_halves = [&](const Tensor& rotary) {
    return config_.rotates_adjacent_pairs ? pairs_to_halves(rotary) : rotary;
  };
  return {queries[0], in_halves(queries[1]), in_halves(latent_and_key[1]), norm_(pass, latent_and_key[0].contiguous())};
}

// In both of the next two, a head's rotary values go first, which is where the backend's RoPE expects them.
Tensor LatentAttention::attend_expanded(const MixerCall& call, const Inputs& inputs) const {
  const Pass& pass = call.pass;
  const int64_t count = inputs.plain_queries.size(1);
  const kernels::Heads heads{count, count, padded_size()};
  const auto keys_and_values = up_(pass, inputs.latent, &call.overlap.in)
                                   .value.unflatten(1, {count, -1})
                                   .split_with_sizes({latent_.plain_size, latent_.value_size}, 2);
  const Tensor rotary_keys = inputs.rotary_key.unsqueeze(1).expand({-1, count, -1});
  Tensor qkv = at::cat(
      {joined_heads({inputs.rotary_queries, inputs.plain_queries}, heads.size),
       joined_heads({rotary_keys, keys_and_values[0]}, heads.size), joined_heads({keys_and_values[1]}, heads.size)},
      1);
  if (config_.rope) qkv = pass.backend.rope(qkv, heads, pass.rope_table(*config_.rope));
  Tensor mixed = attend_without_cache(call, describe_attention(call, config_, heads),
                                      with_grown_queries(pass, config_, heads, qkv));
  if (latent_.value_size == heads.size) return mixed;
  return mixed.unflatten(1, {count, heads.size}).slice(2, 0, latent_.value_size).flatten(1).contiguous();
}

// A bias on the keys adds the same to all of a query's scores, so it has no effect.
Tensor LatentAttention::attend_to_latents(const MixerCall& call, const Inputs& inputs) const {
  const Pass& pass = call.pass;
  const int64_t count = inputs.plain_queries.size(1);
  const kernels::Heads heads{count, 1, latent_.rotary_size + latent_.rank};
  const auto changes = [this](const Adapter& adapter) { return up_.is_changed_by(adapter); };
  const auto absorb_keys = [&](const Adapter& adapter, ops::Range rows) {
    return HeadMatrices(up_.under(adapter)[0], count, {0, latent_.plain_size})
        .backward(rows_of(inputs.plain_queries, rows));
  };
  const Tensor queries = joined_heads({inputs.rotary_queries, pass.by_adapter(changes, absorb_keys).value}, heads.size);
  Tensor packed = at::cat({queries, inputs.rotary_key, inputs.latent.value}, 1);
  // To RoPE, the key is one more query head.
  if (config_.rope) packed = pass.backend.rope(packed, {count + 1, 0, heads.size}, pass.rope_table(*config_.rope));
  ops::Attention attention = describe_attention(call, config_, heads);
  attention.values_are_keys = true;
  const Tensor latents =
      pass.backend
          .paged_attention(with_grown_queries(pass, config_, heads, packed), attention, call.cache, pass.batch.pages)
          .unflatten(1, {count, heads.size})
          .slice(2, latent_.rotary_size);
  const auto expand_values = [&](const Adapter& adapter, ops::Range rows) {
    return HeadMatrices(up_.under(adapter)[0], count, {latent_.plain_size, latent_.value_size})
        .forward(rows_of(latents, rows));
  };
  return pass.by_adapter(changes, expand_values).value.flatten(1).contiguous();
}

Tensor LatentAttention::partial(const MixerCall& call, const ops::Activation& x) const {
  const Inputs inputs = project(call, x);
  const Tensor mixed = call.pass.is_decoding() ? attend_to_latents(call, inputs) : attend_expanded(call, inputs);
  return out_.partial(call.pass, mixed, &call.overlap.out);
}

}  // namespace graft::model
