#include "model/linear.h"

#include <algorithm>

#include "base/random.h"

namespace graft::model {
namespace {

ops::LinearPart as_part(const Projection& projection) {
  if (!projection.adapter) return {projection.weight};
  return {projection.weight, projection.adapter->a, projection.adapter->b, projection.adapter->scale};
}

ops::Dropout adapter_dropout(const Projection& projection, const Tensor& noise) {
  ops::Dropout dropout = dropout_at(projection.name, projection.adapter ? projection.adapter->dropout : 0, noise);
  dropout.first_column = projection.cut.first_input;
  return dropout;
}

// With x' the dropped-out input and g = magnitude / row length, PEFT's DoRA is
//   y = g * (W x' + scale * B A x') + W (x - x') + bias.
// Returns the sum that g scales and the one that it doesn't, side by side.
Tensor partial_dora_with_dropout(const Linear& linear, const ops::Backend& backend, const ops::Activation& x,
                                 const Tensor& noise) {
  std::vector<Tensor> sums(2 * linear.parts.size());
  for (size_t i = 0; i < linear.parts.size(); ++i) {
    const Projection& projection = linear.parts[i];
    const ops::Activation kept = backend.dropout(x, adapter_dropout(projection, noise));
    const ops::Activation rest(x.value - kept.value,
                               [whole = x.keep(), part = kept.keep()] { return whole() - part(); });
    sums[i] = backend.linear(kept, {as_part(projection)});
    sums[linear.parts.size() + i] = backend.linear(rest, {{projection.weight}});
  }
  return at::cat(sums, 1);
}

// The parts' vectors end to end, with `otherwise` for a part that has none. Undefined if no part has one.
template <class VectorOf>
Tensor joined(const std::vector<Projection>& parts, float otherwise, const VectorOf& vector_of) {
  std::vector<Tensor> vectors(parts.size());
  std::ranges::transform(parts, vectors.begin(), vector_of);
  const auto present = std::ranges::find_if(vectors, [](const Tensor& vector) { return vector.defined(); });
  if (present == vectors.end()) return {};
  for (size_t i = 0; i < parts.size(); ++i) {
    if (!vectors[i].defined()) vectors[i] = present->new_full({parts[i].weight.out}, otherwise);
  }
  return vectors.size() == 1 ? vectors[0] : at::cat(vectors);
}

}  // namespace

ops::Dropout dropout_at(std::string_view path, float probability, const Tensor& noise) {
  if (!noise.defined() || probability == 0) return {};
  return {probability, static_cast<uint32_t>(derive(0, path)), noise};
}

Tensor Projection::total_bias() const {
  if (!adapter || !adapter->bias.defined()) return bias;
  return bias.defined() ? bias.add(adapter->bias, adapter->scale) : adapter->bias * adapter->scale;
}

// |W + s B A|² = |W|² + Σ_r s B * (2 W Aᵀ + s B A Aᵀ), which never forms B A.
void Projection::refresh(const ops::Backend& backend, const parallel::Group& group) {
  if (!has_dora()) return;
  const at::NoGradGuard no_grad;
  LowRank& dora = *adapter;
  if (!dora.base_squares.defined()) dora.base_squares = backend.row_squares(weight);
  const Tensor scaled_b = dora.b * dora.scale;
  const Tensor w_a = backend.linear(dora.a.to(backend.activations()), {{weight}}).to(at::kFloat).t();
  const Tensor change = (scaled_b * w_a.addmm(scaled_b, dora.a.mm(dora.a.t()), /*beta=*/2)).sum(1);
  const Tensor squares = dora.base_squares + change;
  if (cut.side == Cut::Side::kInputs) group.all_reduce(squares);
  dora.row_lengths = squares.sqrt();
  if (!dora.magnitude.defined()) dora.magnitude = dora.row_lengths.clone();
}

Tensor Linear::partial(const ops::Backend& backend, const ops::Activation& x, const Tensor& noise,
                       const ops::LinearOverlap* overlap) const {
  std::vector<ops::LinearPart> products;
  for (const Projection& projection : parts) {
    products.push_back(as_part(projection));
    products.back().overlap = overlap;
    const ops::Dropout dropout = adapter_dropout(projection, noise);
    if (dropout.probability == 0) continue;
    if (projection.has_dora()) return partial_dora_with_dropout(*this, backend, x, noise);
    products.back().adapter_input = backend.dropout(x, dropout);
  }
  return backend.linear(x, products);
}

ops::Activation Linear::finish(const ops::Backend& backend, const Tensor& sum) const {
  const Tensor bias = joined(parts, 0, [](const Projection& part) { return part.total_bias(); });
  const Tensor gain =
      joined(parts, 1, [](const Projection& part) { return part.has_dora() ? part.adapter->gain() : Tensor(); });
  if (!bias.defined() && !gain.defined()) return sum;
  if (sum.size(1) == width()) return backend.scale_shift(sum, gain, bias);
  const auto halves = sum.chunk(2, 1);  // From partial_dora_with_dropout.
  return backend.add(backend.scale_shift(halves[0].contiguous(), gain, bias).value, halves[1]);
}

int64_t Linear::width() const {
  int64_t total = 0;
  for (const Projection& part : parts) total += part.weight.out;
  return total;
}

}  // namespace graft::model
