#include "model/layers/pass.h"

#include "base/random.h"
#include "model/rope_table.h"
#include "ops/autograd.h"

namespace graft::model {

Tensor rows_of(const Tensor& x, ops::Range rows) {
  return !x.defined() || rows.count == x.size(0) ? x : x.narrow(0, rows.first, rows.count);
}

ops::Activation rows_of(const ops::Activation& x, ops::Range rows) {
  return rows.count == x.value.size(0) ? x : ops::Activation(rows_of(x.value, rows));
}

ops::Activation multiplied(const ops::Activation& x, double factor) {
  if (factor == 1) return x;
  return {x.value * factor, [input = x.keep(), factor] { return input() * factor; }};
}

Pass::Pass(const Config& config, const ops::Backend& backend, const parallel::Group& group, const Batch& batch)
    : config(config),
      backend(backend),
      group(group),
      batch(batch),
      dropout_seeds(batch.dropout_seeds),
      loans_(std::make_shared<std::map<std::string, Loan>>()),
      rope_tables_(std::make_shared<std::list<std::pair<Rope, Tensor>>>()) {
  TORCH_INTERNAL_ASSERT(!batch.adapters.empty());
  for (const AdapterRun& run : batch.adapters) runs.push_back({run.adapter, run.tokens});
}

Pass Pass::over_outputs() const {
  Pass other = *this;
  other.rows_are_outputs_ = true;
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

Tensor Pass::lend(const std::string& name, const Tensor& value, const Tensor& carrier) const {
  (*loans_)[name].value = data_of(value);  // A stage that is being recomputed finds its borrowers' gradients there.
  return ops::differentiable(carrier, {carrier, value}, [loans = loans_, name](const Tensor& d_carrier) {
    return std::vector{d_carrier, std::exchange(loans->at(name), {}).gradient};
  });
}

Tensor Pass::borrow(const std::string& name, ops::Range columns) const {
  const Tensor part = loans_->at(name).value.narrow(1, columns.first, columns.count);
  const auto collect = [loans = loans_, name, columns](const Tensor& d_part) {
    Loan& loan = loans->at(name);
    if (!loan.gradient.defined()) loan.gradient = loan.value.new_zeros(loan.value.sizes(), at::kFloat);
    loan.gradient.narrow(1, columns.first, columns.count).add_(d_part);
    return std::vector<Tensor>(1);
  };
  // The lender's graph may not have been built yet, so an empty leaf stands in for it.
  const Tensor borrowed = at::GradMode::is_enabled()
                              ? ops::differentiable(part, {at::empty({}, part.options()).requires_grad_()}, collect)
                              : part;
  return rows_are_outputs_ ? borrowed.index_select(0, batch.outputs) : borrowed;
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
