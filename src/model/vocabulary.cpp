#include "model/vocabulary.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/embedding.h>

#include "ops/collectives.h"

namespace graft::model {
namespace {

// Autograd would make the gradient as large as the table, for every batch.
Tensor rows_of(const Tensor& table, const Tensor& ids, int64_t padding) {
  const Tensor sum = gradient_buffer(table);
  if (!sum.defined()) return at::embedding(table, ids, padding).to(at::kFloat);
  return ops::differentiable(at::embedding(data_of(table), ids), {table}, [sum, ids, padding](const Tensor& d_rows) {
    sum.index_add_(0, ids, padding < 0 ? d_rows : d_rows * ids.ne(padding).unsqueeze(1));
    return std::vector<Tensor>(1);
  });
}

}  // namespace

Tensor look_up(const Projection& table, const Tensor& ids, int64_t padding) {
  Tensor x = rows_of(table.weight.values, ids, padding);
  if (!table.adapter) return x;
  const LowRank& adapter = *table.adapter;
  x = x + at::embedding(adapter.a.t(), ids, padding).mm(adapter.b.t()) * adapter.scale;
  return adapter.dora ? x * adapter.gain() : x;
}

Projection Vocabulary::head_in_use(const Config& config) const {
  Projection used = head;
  if (config.tied_head) used.weight = ops::Weight::of(embedding.weight.values);
  used.weight.prepared = head.weight.prepared;
  return used;
}

Tensor Vocabulary::embed(const Config& config, const parallel::Group& group, const Tensor& ids) const {
  if (is_sharded()) {  // Each token's row is on one rank, and the others add zeros.
    const int64_t first = embedding.cut.first_input;
    const Tensor nearest = (ids - first).clamp(0, embedding.weight.in - 1);
    return ops::reduce_from_shards(
        group, look_up(embedding, nearest, config.padding_token - first) * nearest.eq(ids - first).unsqueeze(1));
  }
  if (!embedding_rows.defined()) return look_up(embedding, ids, config.padding_token);
  const Tensor slots = ids.new_full({config.vocabulary}, -1)
                           .index_copy_(0, embedding_rows.ids, at::arange(embedding_rows.ids.numel(), ids.options()));
  const int64_t padding = config.padding_token;
  const Tensor slot = slots.index_select(0, ids);
  const Tensor own = at::embedding(embedding_rows.values, slot.clamp_min(0));
  return own.where(ids.ne(padding).unsqueeze(1), data_of(own))
      .where(slot.ge(0).unsqueeze(1), look_up(embedding, ids.clamp_max(embedding.weight.in - 1), padding));
}

Tensor Vocabulary::logits(const Config& config, const ops::Backend& backend, const ops::Activation& x,
                          const Tensor& noise) const {
  const Projection table = head_in_use(config);
  Tensor of_table = table.adapter || at::GradMode::is_enabled() ? Linear{{table}}(backend, x, noise).value
                                                                : backend.project(x.value, std::array{&table.weight});
  const TokenRows& rows = head_rows_in_use(config);
  if (!rows.defined()) return of_table;
  return at::constant_pad_nd(of_table, {0, config.vocabulary - of_table.size(1)})
      .index_copy_(1, rows.ids, x.value.mm(rows.values.type_as(x.value).t()));
}

}  // namespace graft::model
