#include "model/layers/pass.h"

#include "base/random.h"
#include "model/rope_table.h"

namespace graft::model {

Tensor rows_of(const Tensor& x, ops::Range rows) {
  return !x.defined() || rows.count == x.size(0) ? x : x.narrow(0, rows.first, rows.count);
}

ops::Activation rows_of(const ops::Activation& x, ops::Range rows) {
  return rows.count == x.value.size(0) ? x : ops::Activation(rows_of(x.value, rows));
}

Pass::Pass(const Config& config, const ops::Backend& backend, const parallel::Group& group, const Batch& batch)
    : config(config),
      backend(backend),
      group(group),
      batch(batch),
      dropout_seeds(batch.dropout_seeds),
      rope_tables_(std::make_shared<std::list<std::pair<Rope, Tensor>>>()) {
  TORCH_INTERNAL_ASSERT(!batch.adapters.empty());
  for (const AdapterRun& run : batch.adapters) runs.push_back({run.adapter, run.tokens});
}

Pass Pass::over_outputs() const {
  Pass other = *this;
  for (size_t i = 0; i < runs.size(); ++i) other.runs[i].rows = batch.adapters[i].outputs;
  if (dropout_seeds.defined()) other.dropout_seeds = dropout_seeds.index_select(0, batch.outputs);
  return other;
}

Pass Pass::over(const Adapter& adapter, int64_t count, Tensor seeds) const {
  Pass other = *this;
  other.runs = {{&adapter, {0, count}}};
  other.dropout_seeds = std::move(seeds);
  return other;
}

const Tensor& Pass::rope_table(const Rope& rope) const {
  for (const auto& [known, table] : *rope_tables_) {
    if (known == rope) return table;
  }
  return rope_tables_->emplace_back(rope, model::rope_table(rope, batch.positions, batch.row_lengths)).second;
}

ops::Dropout Pass::dropout(std::string_view path, float probability, std::optional<ops::Range> rows) const {
  if (!dropout_seeds.defined() || probability == 0) return {};
  return {probability, static_cast<uint32_t>(derive(0, path)), rows ? rows_of(dropout_seeds, *rows) : dropout_seeds};
}

std::vector<Pass::Run> Pass::distinct_runs(const std::function<bool(const Adapter&)>& changes) const {
  std::vector<Run> distinct;
  for (const Run& run : runs) {
    if (run.rows.count == 0) continue;
    const Adapter* adapter = changes(*run.adapter) ? run.adapter : &no_adapter();
    if (distinct.empty() || distinct.back().adapter != adapter) distinct.push_back({adapter, {run.rows.first, 0}});
    distinct.back().rows.count += run.rows.count;
  }
  return distinct;
}

}  // namespace graft::model
