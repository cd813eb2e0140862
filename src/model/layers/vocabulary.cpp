#include "model/layers/vocabulary.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/embedding.h>

#include "ops/collectives.h"

namespace graft::model {
namespace {

// A trained table's gradient goes straight to the optimiser's buffer. Autograd would make a new one as large as the
// table for every batch.
Tensor gather_rows(const ops::Weight& weight, const Tensor& ids, int64_t padding) {
  if (weight.is_packed()) return weight.rows_at(ids);
  const Tensor& table = weight.values;
  const Tensor sum = gradient_buffer(table);
  if (!sum.defined()) return at::embedding(table, ids, padding).to(at::kFloat);
  return ops::differentiable(at::embedding(data_of(table), ids), {table}, [sum, ids, padding](const Tensor& d_rows) {
    sum.index_add_(0, ids, padding < 0 ? d_rows : d_rows * ids.ne(padding).unsqueeze(1));
    return std::vector<Tensor>(1);
  });
}

}  // namespace

Tensor look_up(const AdaptedProjection& table, const Tensor& ids, int64_t padding) {
  Tensor x = gather_rows(table.weight, ids, padding);
  if (!table.low_rank) return x;
  const LowRank& update = *table.low_rank;
  x = x + at::embedding(update.a.t(), ids, padding).mm(update.b.t()) * update.scale;
  return update.dora ? x * update.gain() : x;
}

AdaptedProjection Vocabulary::head_under(const Adapter& adapter) const {
  AdaptedProjection used = head.under(adapter);
  if (!is_tied(adapter)) return used;
  const Replacement* own = adapter.replacement(embedding.name, ".weight");
  used.weight = own != nullptr ? ops::Weight::of(own->value) : embedding.weight.transpose();
  if (own == nullptr) used.weight.prepared = head.weight.prepared;
  return used;
}

Tensor Vocabulary::embed(const Pass& pass, const Adapter& adapter, const Tensor& ids) const {
  const AdaptedProjection table = embedding.under(adapter);
  const int64_t padding = pass.config.padding_token;
  if (is_sharded(adapter)) {  // Each token's row is on one rank, and the other ranks contribute zeros.
    const int64_t first = embedding.partition.first_input();
    const Tensor nearest = (ids - first).clamp(0, table.weight.in - 1);
    return ops::reduce_from_shards(pass.group,
                                   look_up(table, nearest, padding - first) * nearest.eq(ids - first).unsqueeze(1));
  }
  const TokenRows& rows = adapter.embedding_rows;
  if (!rows.defined()) return look_up(table, ids, padding);
  // A token's slot is its index among the adapter's rows, or -1.
  const Tensor slots = ids.new_full({pass.config.vocabulary + adapter.new_tokens}, -1)
                           .index_copy_(0, rows.ids, at::arange(rows.ids.numel(), ids.options()))
                           .index_select(0, ids);
  const Tensor own = at::embedding(rows.values, slots.clamp_min(0));
  return own.where(ids.ne(padding).unsqueeze(1), data_of(own))
      .where(slots.ge(0).unsqueeze(1), look_up(table, ids.clamp_max(table.weight.in - 1), padding));
}

Tensor Vocabulary::table_logits(const Pass& pass, const ops::Activation& x) const {
  const Adapter& adapter = *pass.runs.at(0).adapter;
  const AdaptedProjection table = head_under(adapter);
  const auto product = [&](const ops::Activation& input) {
    return table.low_rank || at::GradMode::is_enabled() ? Linear{{{head.name, table.weight}}}(pass, input).value
                                                        : pass.backend.project(input.value, std::array{&table.weight});
  };
  if (!is_sharded(adapter)) return product(x);
  const Split by_column = head.partition.of_weight(/*transposed=*/true);
  const Tensor shard = product(ops::copy_to_shards(pass.group, x.value));
  return ops::differentiable(by_column.gather(data_of(shard), pass.group), {shard},
                             [by_column, &group = pass.group](const Tensor& d_logits) {
                               return std::vector{by_column.shard_of(d_logits, group)};
                             });
}

Tensor Vocabulary::with_token_rows(const Pass& pass, const Adapter& adapter, const Tensor& x,
                                   const Tensor& logits) const {
  const TokenRows& rows = head_rows(adapter);
  if (!rows.defined()) return logits;
  return at::constant_pad_nd(logits, {0, pass.config.vocabulary + adapter.new_tokens - logits.size(1)})
      .index_copy_(1, rows.ids, x.mm(rows.values.type_as(x).t()));
}

}  // namespace graft::model
