#include "model/layers/attention.h"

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

std::vector<int64_t> qkv_widths(const AttentionConfig& config) {
  const kernels::Heads& heads = config.heads;
  if (config.qkv_alternate_by_head) return {heads.packed_width()};
  const int64_t queries = (config.has_output_gate ? 2 : 1) * heads.query_width();
  if (config.sharing == AttentionConfig::Sharing::kBorrows) return {queries};
  return {queries, heads.key_width(), heads.key_width()};
}

// Takes the gates out from between the queries' heads. Returns packed Q, K and V, and the gates.
std::pair<Tensor, Tensor> separate_gates(const ops::Backend& backend, const kernels::Heads& heads, const Tensor& wide) {
  std::vector<int64_t> widths(2 * heads.query, heads.size);
  widths.push_back(2 * heads.key_width());
  const std::vector<Tensor> pieces = wide.split_with_sizes(widths, 1);
  std::vector<ops::Activation> qkv, gates;
  for (size_t i = 0; i < pieces.size(); ++i) (i % 2 == 0 ? qkv : gates).emplace_back(pieces[i]);
  return {backend.side_by_side(qkv).value, backend.side_by_side(gates).value};
}

}  // namespace

Attention::Attention(BlockLoader& block, AttentionConfig config)
    : config_(std::move(config)),
      qkv_(block.column_parallel(config_.qkv, block.config().hidden, qkv_widths(config_), config_.qkv_bias)),
      out_(block.row_parallel(config_.out, config_.heads.query_width(), config_.out_bias)) {
  if (!config_.query_norm.empty())
    query_norm_ = block.head_norm(config_.query_norm, config_.heads.size, block.config().norm);
  if (!config_.key_norm.empty()) key_norm_ = block.head_norm(config_.key_norm, config_.heads.size, block.config().norm);
  qkv_.bias_setting = out_.bias_setting = config_.bias_setting;
}

Modules Attention::modules() {
  Modules modules{.linears = {&qkv_, &out_}};
  if (query_norm_) modules.norms.push_back(&*query_norm_);
  if (key_norm_) modules.norms.push_back(&*key_norm_);
  return modules;
}

MixerTraits Attention::traits() const {
  return {.reads_shared_tokens = true,
          .cached_values = borrows() ? 0 : 2 * config_.heads.key_width(),
          .heads = config_.heads.key_value};
}

MixerMemory Attention::memory(const Adapter& adapter, int64_t ranks) const {
  const kernels::Heads& heads = config_.heads;
  const int64_t qkv = heads.packed_width() / ranks;
  const int64_t output_and_log_sums = (heads.query_width() + heads.query) / ranks;
  const int64_t adapters = qkv_.adapter_values(adapter, ranks) + out_.adapter_values(adapter, ranks);
  const int64_t gates_and_gated = config_.has_output_gate ? 2 * heads.query_width() / ranks : 0;
  const int64_t keys = heads.key_width() / ranks;
  const int64_t before_norms =
      (query_norm_ ? qkv - (borrows() ? 2 * keys : 0) : 0) + (config_.normalizes_values && !borrows() ? keys : 0);
  return {.stored = qkv + before_norms + output_and_log_sums + gates_and_gated + adapters,
          .working = 2 * qkv,
          .lent = lends() ? qkv + 2 * keys : 0};
}

// Returns packed Q, K and V, with V as attention takes it.
Tensor Attention::with_values(const Pass& pass, const kernels::Heads& heads, const Tensor& projected) const {
  if (!config_.normalizes_values && !config_.values_from_keys) return projected;
  Tensor values = projected.slice(1, -heads.key_width());
  if (config_.normalizes_values) {
    const ops::Norm norm{.gain = at::ones({heads.size}, values.options().dtype(at::kFloat)),
                         .epsilon = pass.config.norm.epsilon};
    values = pass.backend.norm(values.contiguous().view({-1, heads.size}), norm).value.view(values.sizes());
  }
  return pass.backend.side_by_side({projected.slice(1, 0, heads.query_width() + heads.key_width()), values}).value;
}

Tensor Attention::normalize_heads(const Pass& pass, const kernels::Heads& heads, const Tensor& qkv) const {
  if (!query_norm_) return qkv;
  const NormLayer& query = *query_norm_;
  const NormLayer& key = key_norm_ ? *key_norm_ : query;  // A block that borrows has no keys to normalise.
  const auto changes = [&](const Adapter& adapter) {
    return query.is_changed_by(adapter) || key.is_changed_by(adapter);
  };
  const auto normalize = [&](const Adapter& adapter, ops::Range rows) {
    return pass.backend.head_norm(rows_of(qkv, rows), heads, query.under(adapter), key.under(adapter));
  };
  return pass.by_adapter(changes, normalize).value;
}

Tensor Attention::normalize_and_rotate(const Pass& pass, const kernels::Heads& heads, const Tensor& qkv) const {
  const Tensor normed = normalize_heads(pass, heads, qkv);
  return config_.rope ? pass.backend.rope(normed, heads, pass.rope_table(*config_.rope)) : normed;
}

Tensor Attention::with_grown_queries(const Pass& pass, const kernels::Heads& heads, const Tensor& qkv) const {
  if (config_.query_growth == 0 || !config_.rope) return qkv;
  const int64_t original = config_.rope->original_positions;
  // No position reaches the number of the batch's tokens plus those that come before a segment.
  const int64_t earlier = std::ranges::max(pass.batch.segments, {}, &ops::Segment::earlier_length).earlier_length;
  if (earlier + qkv.size(0) <= original) return qkv;
  const Tensor factors = pass.batch.positions.floor_divide(original).to(at::kFloat).log1p() * config_.query_growth + 1;
  const auto parts = qkv.split_with_sizes({heads.query_width(), 2 * heads.key_width()}, 1);
  return at::cat({(parts[0] * factors.unsqueeze(1)).type_as(qkv), parts[1]}, 1);
}

Tensor Attention::attend(const MixerCall& call, const kernels::Heads& heads, Tensor qkv) const {
  const Pass& pass = call.pass;
  const Batch& batch = pass.batch;
  ops::Dropout dropout = pass.dropout(call.stage_name + ".attention", pass.config.dropout.attention);
  // Each head takes the next site, so a head's mask doesn't depend on the rank that has it.
  dropout.site += static_cast<uint32_t>(pass.group.rank() * heads.query);
  const ops::Attention attention{heads,          batch.segments,    config_.scale, dropout,
                                 config_.window, config_.score_cap, batch.bounds};
  if (pass.is_decoding()) {
    // A borrower has no cache, and uses the lender's, to which it writes the same keys and values again.
    const std::string name = config_.shared_name + ".cache";
    if (lends()) pass.lend(name, call.cache, {});
    const Tensor cache = borrows() ? pass.borrow(name, {0, 2 * heads.key_width()}) : call.cache;
    return pass.backend.paged_attention(qkv, attention, cache, batch.pages);
  }
  const Tensor earlier = share_prefix(batch.prefix, call.stage_name, heads.query_width(), qkv);
  return pass.backend.attention(qkv, attention, earlier);
}

Tensor Attention::partial(const MixerCall& call, const ops::Activation& x) const {
  const Pass& pass = call.pass;
  const int64_t ranks = qkv_.parts[0].partition.ranks;
  const kernels::Heads heads{config_.heads.query / ranks, config_.heads.key_value / ranks, config_.heads.size};
  Tensor qkv = qkv_(pass, x, &call.overlap.in).value;
  if (config_.qkv_alternate_by_head)
    qkv = qkv.unflatten(1, {-1, 3, heads.size}).transpose(1, 2).flatten(1).contiguous();
  Tensor gates;
  if (config_.has_output_gate) std::tie(qkv, gates) = separate_gates(pass.backend, heads, qkv);
  if (borrows()) {
    const Tensor queries = normalize_and_rotate(pass, {heads.query, 0, heads.size}, qkv);
    qkv = pass.backend.side_by_side({queries, pass.borrow(config_.shared_name, {0, 2 * heads.key_width()})}).value;
  } else {
    qkv = normalize_and_rotate(pass, heads, with_values(pass, heads, qkv));
    if (lends()) qkv = pass.lend(config_.shared_name, qkv.slice(1, heads.query_width()), qkv);
  }
  const Tensor mixed = attend(call, heads, with_grown_queries(pass, heads, qkv));
  return out_.partial(pass, gates.defined() ? mixed * gates.sigmoid() : mixed, &call.overlap.out);
}

}  // namespace graft::model
