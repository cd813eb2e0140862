// CudaBackend's linear layer of all the experts, as grouped products whose sizes stay on the device.
#include "ops/autograd.h"
#include "ops/cuda/backend.h"
#include "ops/cuda/views.h"

namespace graft::ops::cuda {
namespace {

constexpr int64_t kAlignedValues = 8;  // A grouped product's rows must start at multiples of 16 bytes.

using ExpertWeights = std::vector<std::vector<Weight>>;

int64_t width_of(const ExpertWeights& experts) {
  int64_t width = 0;
  for (const Weight& weight : experts[0]) width += weight.out;
  return width;
}

// Views the experts' dense weights as [experts, out, in], if they lie at equal distances in one allocation. With
// `of_gradients` it views their gradients' buffers instead. Otherwise the result is undefined.
Tensor view_as_stack(const ExpertWeights& experts, bool of_gradients) {
  std::vector<Tensor> matrices;
  for (const std::vector<Weight>& parts : experts) {
    Tensor& joined = matrices.emplace_back();
    for (const Weight& part : parts) {
      if (part.is_packed() || (part.transposed && parts.size() > 1)) return {};
      const Tensor own = of_gradients ? gradient_buffer(part.values) : data_of(part.values);
      joined = joined.defined() ? end_to_end(joined, own) : own;
      if (!joined.defined()) return {};
    }
  }
  const Tensor& first = matrices[0];
  const int64_t distance = matrices.size() > 1 ? matrices[1].storage_offset() - first.storage_offset() : first.numel();
  if (distance < first.numel() || distance % kAlignedValues != 0 || first.storage_offset() % kAlignedValues != 0)
    return {};
  for (int64_t offset = first.storage_offset(); const Tensor& matrix : matrices) {
    if (!matrix.is_alias_of(first) || matrix.dtype() != first.dtype() || matrix.storage_offset() != offset) return {};
    offset += distance;
  }
  const Tensor stack =
      first.as_strided({std::ssize(matrices), first.size(0), first.size(1)}, {distance, first.size(1), 1});
  return experts[0][0].transposed ? stack.mT() : stack;
}

// Returns the gradient of each weight in turn, or nothing for those whose buffers it has added to.
std::vector<Tensor> distribute_gradient(const ExpertWeights& experts, const Tensor& d_stack) {
  const Tensor buffers = view_as_stack(experts, /*of_gradients=*/true);
  if (buffers.defined()) buffers.add_(d_stack);
  std::vector<Tensor> gradients;
  for (int64_t expert = 0; expert < std::ssize(experts); ++expert) {
    for (int64_t row = 0; const Weight& weight : experts[expert]) {
      const Tensor own = d_stack[expert].narrow(0, std::exchange(row, row + weight.out), weight.out);
      gradients.push_back(buffers.defined() ? Tensor() : weight.transposed ? own.t() : own);
    }
  }
  return gradients;
}

}  // namespace

Tensor CudaBackend::stack_of(const ExpertWeights& experts, at::ScalarType type) const {
  if (const Tensor view = view_as_stack(experts, /*of_gradients=*/false); view.defined()) return view.to(type);
  Tensor stack = at::empty({std::ssize(experts), width_of(experts), experts[0][0].in}, activations().dtype(type));
  for (int64_t expert = 0; expert < std::ssize(experts); ++expert) {
    for (int64_t row = 0; const Weight& weight : experts[expert])
      stack[expert].narrow(0, std::exchange(row, row + weight.out), weight.out).copy_(matrix_of(weight, type));
  }
  return stack;
}

// Multiplies each expert's rows of x by the transpose of its matrix in `stack()`, which is a function of `sources`.
// `to_sources` turns the stack's gradient into theirs.
Tensor CudaBackend::grouped_product(const Activation& x, const Tensor& ends, const Activation::Recipe& stack,
                                    std::vector<Tensor> sources, const Backward& to_sources) const {
  const bool stack_trains = std::ranges::any_of(sources, needs_gradient);
  sources.insert(sources.begin(), x.value);
  const auto backward = [this, ends, stack, to_sources, stack_trains, input = x.keep(),
                         x_trains = needs_gradient(x.value)](const Tensor& d_y) {
    const Tensor d_out = plain(d_y);
    std::vector<Tensor> gradients = {x_trains ? platform_->grouped_product(d_out, stack(), ends) : Tensor()};
    if (stack_trains)
      std::ranges::move(to_sources(platform_->grouped_product(d_out.t(), plain(input()), ends)),
                        std::back_inserter(gradients));
    return gradients;
  };
  return differentiable(platform_->grouped_product(plain(x.value), stack().mT(), ends), sources, backward);
}

Tensor CudaBackend::grouped_linear(const Activation& x, const GroupedLinear& layer) const {
  const at::ScalarType type = x.value.scalar_type();
  const int64_t experts = layer.ends.numel(), rank = layer.a.defined() ? layer.a.size(0) / experts : 0;
  const auto is_aligned = [](int64_t size) { return size % kAlignedValues == 0; };
  if (!has(Operation::kExperts) || type == at::kFloat ||
      !std::ranges::all_of(std::array{x.value.size(1), width_of(layer.weights), rank}, is_aligned))
    return Backend::grouped_linear(x, layer);

  const auto weights = std::make_shared<const ExpertWeights>(layer.weights);
  std::vector<Tensor> values;
  for (const std::vector<Weight>& parts : *weights)
    std::ranges::transform(parts, std::back_inserter(values), &Weight::values);
  Tensor y = grouped_product(
      x, layer.ends, [this, weights, type] { return stack_of(*weights, type); }, std::move(values),
      [weights](const Tensor& d_stack) { return distribute_gradient(*weights, d_stack); });
  if (rank == 0) return y;

  const auto times = [&](const Activation& input, const Tensor& factors) {
    const Tensor stack = factors.to(type).contiguous();
    return grouped_product(
        input, layer.ends, [kept = data_of(stack)] { return kept; }, {stack},
        [](const Tensor& d_stack) { return std::vector{d_stack}; });
  };
  const Tensor u = times(x, layer.a.unflatten(0, {experts, rank}));
  return y + times(u, layer.b.unflatten(1, {rank, experts}).permute({2, 0, 1}) * layer.scale);
}

}  // namespace graft::ops::cuda
