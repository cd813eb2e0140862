// The reference implementations of the operations of a mixture of experts.
#include <numeric>

#include "ops/backend.h"

namespace graft::ops {

std::vector<int64_t> GroupedLinear::rows() const {
  const Tensor on_host = ends.cpu();
  std::vector<int64_t> counts(on_host.numel());
  std::adjacent_difference(on_host.data_ptr<int32_t>(), on_host.data_ptr<int32_t>() + counts.size(), counts.begin());
  return counts;
}

Activation Backend::dispatch(const Activation& x, const Dispatch& dispatch) const {
  return {x.value.index_select(0, dispatch.tokens),
          [input = x.keep(), tokens = dispatch.tokens] { return input().index_select(0, tokens); }};
}

Tensor Backend::grouped_linear(const Activation& x, const GroupedLinear& layer) const {
  const std::vector<int64_t> rows = layer.rows();
  const int64_t experts = std::ssize(rows);
  const std::vector<Tensor> inputs = x.value.split_with_sizes(rows);
  // Taking the experts' factors one by one would make a gradient of the whole stack's size for each.
  const std::vector<Tensor> as = layer.a.defined() ? layer.a.chunk(experts) : std::vector<Tensor>(experts);
  const std::vector<Tensor> bs = layer.a.defined() ? layer.b.unflatten(1, {-1, experts}).unbind(2) : as;
  std::vector<Tensor> outputs;
  for (int64_t expert = 0; expert < experts; ++expert) {
    if (rows[expert] == 0) continue;
    std::vector<LinearPart> parts;
    int64_t column = 0;
    for (const Weight& weight : layer.weights[expert]) {
      const Tensor b = layer.a.defined() ? bs[expert].narrow(0, column, weight.out).contiguous() : Tensor();
      parts.push_back({weight, as[expert], b, layer.scale});
      column += weight.out;
    }
    outputs.push_back(linear(inputs[expert], parts));
  }
  return at::cat(outputs);
}

Activation Backend::scale_rows(const Activation& x, const Tensor& factors) const {
  return (x.value * factors).type_as(x.value);
}

Tensor Backend::combine(const Tensor& x, const Dispatch& dispatch) const {
  return x.index_select(0, dispatch.rows.flatten())
      .unflatten(0, dispatch.rows.sizes())
      .sum(1, false, at::kFloat)
      .type_as(x);
}

}  // namespace graft::ops
