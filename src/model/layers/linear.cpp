#include "model/layers/linear.h"

#include <algorithm>

namespace graft::model {
namespace {

// With x' the dropped-out input and g = magnitude / row length, PEFT's DoRA is
//   y = g * (W x' + scale * B A x') + W (x - x') + bias.
// Returns the sum that g scales and the sum that it doesn't, side by side.
Tensor dora_product_with_dropout(const ops::Backend& backend, const std::vector<AdaptedProjection>& parts,
                                 const std::vector<ops::Dropout>& dropouts, const ops::Activation& x) {
  std::vector<Tensor> sums(2 * parts.size());
  for (size_t i = 0; i < parts.size(); ++i) {
    const ops::Activation kept = backend.dropout(x, dropouts[i]);
    const ops::Activation rest(x.value - kept.value,
                               [whole = x.keep(), part = kept.keep()] { return whole() - part(); });
    sums[i] = backend.linear(kept, {parts[i].as_part()});
    sums[parts.size() + i] = backend.linear(rest, {{parts[i].weight}});
  }
  return at::cat(sums, 1);
}

// The product of some rows with the weights and low-rank updates of their adapter, as one fused operation.
Tensor fused_product(const Linear& linear, const Pass& pass, const Adapter& adapter, ops::Range rows,
                     const ops::Activation& x, const ops::LinearOverlap* overlap) {
  const std::vector<AdaptedProjection> parts = linear.under(adapter);
  std::vector<ops::Dropout> dropouts(parts.size());
  for (size_t i = 0; i < parts.size(); ++i) {
    const std::optional<LowRank>& low_rank = parts[i].low_rank;
    dropouts[i] = pass.dropout(linear.parts[i].name, low_rank ? low_rank->dropout : 0, rows);
    dropouts[i].first_column = linear.parts[i].partition.first_input();
  }
  std::vector<ops::LinearPart> products;
  for (size_t i = 0; i < parts.size(); ++i) {
    products.push_back(parts[i].as_part());
    products.back().overlap = overlap;
    products.back().joined = adapter.joined(linear.parts[0].name);
    if (dropouts[i].probability == 0) continue;
    if (parts[i].has_dora()) return dora_product_with_dropout(pass.backend, parts, dropouts, x);
    products.back().adapter_input = pass.backend.dropout(x, dropouts[i]);
  }
  return pass.backend.linear(x, products);
}

// Decoding has few rows, for which a backend has kernels of its own.
Tensor decoding_product(const Linear& linear, const Pass& pass, const Tensor& x) {
  std::vector<const ops::Weight*> weights;
  weights.reserve(linear.parts.size());
  for (const Projection& part : linear.parts) weights.push_back(&part.weight);
  return pass.backend.project(x, weights);
}

// The packed updates that the batch's adapters have for a linear layer.
struct PackedRuns {
  PackedRuns(const Linear& linear, const Pass& pass, bool rescaling) {
    for (const auto& [adapter, rows] : pass.runs) {
      const PackedUpdates::OfLinear* own = rows.count > 0 ? adapter->packed_linear(linear.parts[0].name) : nullptr;
      if (own == nullptr || (rescaling ? !own->rescales : own->rank == 0)) continue;
      runs.push_back({rows, &adapter->packed.values, own->patches});
      largest_rank = std::max(largest_rank, own->rank);
      fully_sharded = adapter->packed.fully_sharded;
    }
  }

  std::vector<ops::PatchedRows> runs;
  int64_t largest_rank = 0;
  bool fully_sharded = false;
};

void add_packed_updates(const Linear& linear, const Pass& pass, const Tensor& x, const Tensor& y) {
  const PackedRuns packed(linear, pass, /*rescaling=*/false);
  if (packed.runs.empty()) return;
  const Tensor u = pass.backend.shrink(x, packed.runs, packed.largest_rank);
  // This all-reduce also serves as S-LoRA's all-gather, since a rank leaves zeros in the other ranks' columns.
  if (packed.fully_sharded && linear.parts[0].partition.is_sharded()) pass.group.all_reduce(u);
  pass.backend.expand(u, packed.runs, y);
}

// Joins the parts' vectors, with `otherwise` for a part that has none. The result is undefined if no part has one.
template <class Part, class VectorOf>
Tensor joined(const std::vector<Part>& parts, float otherwise, const VectorOf& vector_of) {
  std::vector<Tensor> vectors(parts.size());
  std::ranges::transform(parts, vectors.begin(), vector_of);
  const auto present = std::ranges::find_if(vectors, [](const Tensor& vector) { return vector.defined(); });
  if (present == vectors.end()) return {};
  for (size_t i = 0; i < parts.size(); ++i) {
    if (!vectors[i].defined()) vectors[i] = present->new_full({parts[i].weight.out}, otherwise);
  }
  return vectors.size() == 1 ? vectors[0] : at::cat(vectors);
}

// The update of a stack of experts, which has neither a bias nor a gain, doesn't count.
bool has_changed_part(const Linear& linear, const Adapter& adapter) {
  return std::ranges::any_of(linear.parts, [&](const Projection& part) { return part.is_changed_by(adapter); });
}

ops::Activation scale_and_shift(const Linear& linear, const ops::Backend& backend, const Adapter& adapter,
                                const Tensor& sum) {
  const Tensor bias = linear.bias_under(adapter);
  const Tensor gain = linear.gain_under(adapter);
  if (!bias.defined() && !gain.defined()) return sum;
  if (!gain.defined() || sum.size(1) == gain.numel()) return backend.scale_shift(sum, gain, bias);
  const auto halves = sum.chunk(2, 1);  // These are the two sums of dora_product_with_dropout.
  return backend.add(backend.scale_shift(halves[0].contiguous(), gain, bias).value, halves[1]);
}

}  // namespace

ops::LinearPart AdaptedProjection::as_part() const {
  return low_rank ? ops::LinearPart{weight, low_rank->a, low_rank->b, low_rank->scale} : ops::LinearPart{weight};
}

Tensor AdaptedProjection::total_bias() const {
  if (!low_rank || !low_rank->bias.defined()) return bias;
  return bias.defined() ? bias.add(low_rank->bias, low_rank->scale) : low_rank->bias * low_rank->scale;
}

bool Projection::is_changed_by(const Adapter& adapter) const {
  return adapter.low_rank(name) != nullptr || adapter.replacement(name, ".weight") != nullptr ||
         adapter.replacement(name, ".bias") != nullptr;
}

AdaptedProjection Projection::under(const Adapter& adapter) const {
  const Replacement* own = adapter.replacement(name, ".weight");
  const LowRank* low_rank = adapter.low_rank(name);
  return {own != nullptr ? ops::Weight::of(own->value, own->transposed) : weight, adapter.value_of(name, ".bias", bias),
          low_rank != nullptr ? std::optional(*low_rank) : std::nullopt};
}

bool Linear::is_changed_by(const Adapter& adapter) const {
  return (stack && adapter.low_rank(stack->name) != nullptr) || has_changed_part(*this, adapter);
}

std::vector<AdaptedProjection> Linear::under(const Adapter& adapter) const {
  std::vector<AdaptedProjection> adapted;
  adapted.reserve(parts.size());
  for (const Projection& part : parts) adapted.push_back(part.under(adapter));
  if (!stack) return adapted;
  const LowRank* stacked = adapter.low_rank(stack->name);
  if (stacked == nullptr) return adapted;
  const Tensor a = stacked->a.unflatten(0, {stack->experts, -1})[stack->index];
  const Tensor b = stacked->b.unflatten(1, {-1, stack->experts}).select(2, stack->index).contiguous();
  int64_t row = 0;
  for (AdaptedProjection& part : adapted) {
    part.low_rank = {a, b.narrow(0, row, part.weight.out), stacked->scale};
    row += part.weight.out;
  }
  return adapted;
}

Tensor Linear::bias_under(const Adapter& adapter) const {
  if (!has_changed_part(*this, adapter)) return joined(parts, 0, [](const Projection& part) { return part.bias; });
  return joined(under(adapter), 0, [](const AdaptedProjection& part) { return part.total_bias(); });
}

Tensor Linear::gain_under(const Adapter& adapter) const {
  if (!has_changed_part(*this, adapter)) return {};
  return joined(under(adapter), 1, [](const AdaptedProjection& part) {
    return part.low_rank && part.low_rank->dora ? part.low_rank->gain() : Tensor();
  });
}

ops::Activation Linear::with_scaled_sections(const Pass& pass, const ops::Activation& y,
                                             const std::vector<double>& factors) const {
  if (std::ranges::count(factors, 1.0) == std::ssize(factors)) return y;
  const Partition whole = partition();
  std::vector<float> by_column;
  for (size_t i = 0; i < whole.sections.size(); ++i) {
    const int64_t width = shard_begin(whole.sections[i], whole.rank + 1, whole.ranks) -
                          shard_begin(whole.sections[i], whole.rank, whole.ranks);
    by_column.insert(by_column.end(), width, static_cast<float>(factors.at(i)));
  }
  return pass.backend.scale_shift(y.value, pass.backend.upload(at::tensor(by_column)), {});
}

Tensor Linear::partial(const Pass& pass, const ops::Activation& x, const ops::LinearOverlap* overlap) const {
  const auto changes = [this](const Adapter& adapter) { return is_changed_by(adapter); };
  const auto product = [&](const Adapter& adapter, ops::Range rows) {
    if (pass.is_decoding() && !is_changed_by(adapter)) return decoding_product(*this, pass, rows_of(x.value, rows));
    // The pieces of an overlapped product must span the whole batch.
    return fused_product(*this, pass, adapter, rows, rows_of(x, rows), pass.runs.size() == 1 ? overlap : nullptr);
  };
  Tensor y = pass.by_adapter(changes, product).value;
  add_packed_updates(*this, pass, x.value, y);
  return y;
}

ops::Activation Linear::finish(const Pass& pass, const Tensor& sum) const {
  const PackedRuns packed(*this, pass, /*rescaling=*/true);
  if (!packed.runs.empty()) pass.backend.rescale(packed.runs, sum);
  return pass.by_adapter([this](const Adapter& adapter) { return is_changed_by(adapter); },
                         [&](const Adapter& adapter, ops::Range rows) {
                           return scale_and_shift(*this, pass.backend, adapter, rows_of(sum, rows));
                         });
}

int64_t Linear::width() const {
  int64_t total = 0;
  for (const Projection& part : parts) total += part.weight.out;
  return total;
}

Partition Linear::partition() const {
  Partition whole = parts[0].partition;
  for (const Projection& part : std::span(parts).subspan(1))
    std::ranges::copy(part.partition.sections, std::back_inserter(whole.sections));
  return whole;
}

int64_t Linear::adapter_values(const Adapter& adapter, int64_t ranks, bool feeds_activation) const {
  int64_t values = 0;
  bool stores_unscaled = false;
  for (const Projection& part : parts) {
    const LowRank* low_rank = adapter.low_rank(part.name);
    if (low_rank == nullptr) continue;
    values += low_rank->a.size(0);
    stores_unscaled |= low_rank->dora && (!feeds_activation || low_rank->dropout > 0);
  }
  const bool outputs_are_sharded = parts[0].partition.kind == Partition::Kind::kColumn;
  return values + (stores_unscaled ? width() / (outputs_are_sharded ? ranks : 1) : 0);
}

}  // namespace graft::model
