#include "model/mixers/attention.h"

#include "model/mixers/attention_steps.h"

namespace graft::model {
namespace {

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

// Applies pairs_to_halves to the first `rotated` values of each head of the queries and keys.
Tensor with_pairs_in_halves(const kernels::Heads& heads, int64_t rotated, const Tensor& qkv) {
  const auto parts = qkv.split_with_sizes({heads.query_width() + heads.key_width(), heads.key_width()}, 1);
  const auto of_heads = parts[0].unflatten(1, {-1, heads.size}).split_with_sizes({rotated, heads.size - rotated}, 2);
  return at::cat({at::cat({pairs_to_halves(of_heads[0]), of_heads[1]}, 2).flatten(1), parts[1]}, 1);
}

}  // namespace

Attention::Attention(BlockLoader& block, AttentionConfig config)
    : config_(std::move(config)),
      qkv_(block.column_parallel(config_.qkv, block.config().hidden, qkv_widths(config_), config_.qkv_bias)),
      out_(block.row_parallel(config_.out, config_.heads.query_width(), config_.out_bias)) {
  const kernels::Heads& heads = config_.heads;
  const auto load = [&](const std::string& name, int64_t width) -> std::optional<NormLayer> {
    if (name.empty()) return std::nullopt;
    if (config_.norms_span_heads) return block.sharded_norm(name, width, block.config().norm);
    return block.replicated_norm(name, heads.size, block.config().norm);
  };
  query_norm_ = load(config_.query_norm, heads.query_width());
  key_norm_ = load(config_.key_norm, heads.key_width());
  if (!config_.gate.empty())
    gate_ = block.column_parallel({config_.gate}, block.config().hidden, {heads.query_width()});
  if (!config_.sinks.empty()) sinks_ = block.bare(config_.sinks, {heads.query});
  qkv_.bias_setting = out_.bias_setting = config_.bias_setting;
}

Modules Attention::modules() {
  Modules modules{.linears = {&qkv_, &out_}};
  if (query_norm_) modules.norms.push_back(&*query_norm_);
  if (key_norm_) modules.norms.push_back(&*key_norm_);
  if (gate_) modules.linears.push_back(&*gate_);
  if (sinks_) modules.bare.push_back(&*sinks_);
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
  const int64_t adapters = qkv_.adapter_values(adapter, ranks) + out_.adapter_values(adapter, ranks) +
                           (gate_ ? gate_->adapter_values(adapter, ranks) : 0);
  const int64_t gates_and_gated = config_.has_output_gate || gate_ ? 2 * heads.query_width() / ranks : 0;
  const int64_t keys = heads.key_width() / ranks;
  const int64_t before_norms =
      (query_norm_ || config_.normalizes_queries_and_keys ? qkv - (borrows() ? 2 * keys : 0) : 0) +
      (config_.normalizes_values && !borrows() ? keys : 0);
  return {.stored = qkv + before_norms + output_and_log_sums + gates_and_gated + adapters,
          .working = 2 * qkv,
          .lent = lends() ? qkv + 2 * keys : 0};
}

// Returns packed Q, K and V, with V as attention takes it.
Tensor Attention::with_values(const Pass& pass, const kernels::Heads& heads, const Tensor& projected) const {
  if (!config_.normalizes_values && !config_.values_from_keys) return projected;
  Tensor values = projected.slice(1, -heads.key_width());
  if (config_.normalizes_values) {
    const ops::Norm norm = norm_without_gain(pass, heads.size);
    values = pass.backend.norm(values.contiguous().view({-1, heads.size}), norm).value.view(values.sizes());
  }
  return pass.backend.side_by_side({projected.slice(1, 0, heads.query_width() + heads.key_width()), values}).value;
}

Tensor Attention::normalize_heads(const Pass& pass, const kernels::Heads& heads, const Tensor& qkv) const {
  if (config_.normalizes_queries_and_keys) {
    const ops::Norm norm = norm_without_gain(pass, heads.size);
    return pass.backend.head_norm(qkv, heads, norm, norm);
  }
  if (!query_norm_) return qkv;
  const NormLayer& query = *query_norm_;
  const NormLayer& key = key_norm_ ? *key_norm_ : query;  // A block that borrows has no keys to normalise.
  if (config_.norms_span_heads) {
    const auto parts = qkv.split_with_sizes({heads.query_width(), heads.key_width(), heads.key_width()}, 1);
    return pass.backend.side_by_side({query.across_shards(pass, parts[0]), key.across_shards(pass, parts[1]), parts[2]})
        .value;
  }
  const auto changes = [&](const Adapter& adapter) {
    return query.is_changed_by(adapter) || key.is_changed_by(adapter);
  };
  const auto normalize = [&](const Adapter& adapter, ops::Range rows) {
    return pass.backend.head_norm(rows_of(qkv, rows), heads, query.under(adapter), key.under(adapter));
  };
  return pass.by_adapter(changes, normalize).value;
}

Tensor Attention::normalize_and_rotate(const Pass& pass, const kernels::Heads& heads, const Tensor& qkv) const {
  Tensor normed = normalize_heads(pass, heads, qkv);
  if (!config_.rope) return normed;
  if (config_.rotates_adjacent_pairs) normed = with_pairs_in_halves(heads, config_.rope->size, normed);
  return pass.backend.rope(normed, heads, pass.rope_table(*config_.rope));
}

// Returns nothing unless only a norm of each head and RoPE come between the projection and attention.
std::optional<ops::Rotation> Attention::plain_rotation(const Pass& pass) const {
  if (!config_.rope || config_.rotates_adjacent_pairs || config_.query_growth != 0 || config_.norms_span_heads ||
      config_.normalizes_queries_and_keys || borrows() || lends())
    return std::nullopt;
  if (pass.is_decoding() || pass.runs.size() > 1 || pass.batch.prefix.role != SharedPrefix::Role::kNone)
    return std::nullopt;
  ops::Rotation rotation{pass.rope_table(*config_.rope)};
  if (query_norm_) {
    rotation.query_norm = query_norm_->common_to(pass);
    rotation.key_norm = key_norm_.value_or(*query_norm_).common_to(pass);
  }
  return rotation;
}

ops::Attention Attention::describe(const MixerCall& call, const kernels::Heads& heads) const {
  ops::Attention attention = describe_attention(call, config_, heads);
  if (sinks_) attention.sinks = sinks_->value;
  return attention;
}

Tensor Attention::project_out(const MixerCall& call, const Tensor& mixed, const Tensor& gates) const {
  return out_.partial(call.pass, gates.defined() ? mixed * gates.sigmoid() : mixed, &call.overlap.out);
}

Tensor Attention::attend(const MixerCall& call, const kernels::Heads& heads, const Tensor& qkv) const {
  const Pass& pass = call.pass;
  const ops::Attention attention = describe(call, heads);
  if (!pass.is_decoding()) return attend_without_cache(call, attention, qkv);
  // A borrower has no cache, and uses the lender's, to which it writes the same keys and values again.
  const std::string name = config_.shared_name + ".cache";
  if (lends()) pass.lend(name, call.cache, {});
  const Tensor cache = borrows() ? pass.borrow(name, {0, 2 * heads.key_width()}) : call.cache;
  return pass.backend.paged_attention(qkv, attention, cache, pass.batch.pages);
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
  if (gate_) gates = (*gate_)(pass, x, &call.overlap.in).value;
  if (const std::optional<ops::Rotation> rotation = plain_rotation(pass)) {
    const Tensor mixed = pass.backend.rotary_attention(with_values(pass, heads, std::exchange(qkv, {})), *rotation,
                                                       describe(call, heads));
    return project_out(call, mixed, gates);
  }
  if (borrows()) {
    const Tensor queries = normalize_and_rotate(pass, {heads.query, 0, heads.size}, qkv);
    qkv = pass.backend.side_by_side({queries, pass.borrow(config_.shared_name, {0, 2 * heads.key_width()})}).value;
  } else {
    qkv = normalize_and_rotate(pass, heads, with_values(pass, heads, qkv));
    if (lends()) qkv = pass.lend(config_.shared_name, qkv.slice(1, heads.query_width()), qkv);
  }
  return project_out(call, attend(call, heads, with_grown_queries(pass, config_, heads, qkv)), gates);
}

}  // namespace graft::model
