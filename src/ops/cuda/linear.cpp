// CudaBackend's linear layer with LoRA. With A and B joined over the layer's parts, and the scale inside B:
//   u = x Aᵀ      y = u Bᵀ + x Wᵀ      d_u = d_y B      d_x = d_u A + d_y W
// The low-rank product runs first and the base product accumulates onto it, because the base product is compute-bound
// and can hide the extra read. Parts whose weights, or whose gradients' buffers, lie end to end share one product.
#include "ops/autograd.h"
#include "ops/cuda/backend.h"
#include "ops/cuda/views.h"

namespace graft::ops::cuda {
namespace {

constexpr int64_t kPieceColumns = 32;  // Keeps each piece's rows aligned for the tensor cores.

// The autograd inputs are x and then these four for each part.
enum Input { kWeight, kA, kB, kAdapterInput, kInputsInPart };

size_t input_index(size_t part, Input input) { return 1 + kInputsInPart * part + input; }

Tensor columns_of(const Tensor& matrix, Range columns) { return matrix.narrow(1, columns.first, columns.count); }

// Accumulates products into uninitialised memory: the first overwrites it, and the later ones add to it.
class ProductSum {
 public:
  explicit ProductSum(Tensor sum, bool has_values = false) : sum_(std::move(sum)), beta_(has_values ? 1 : 0) {}

  const Tensor& add(const Tensor& a, const Tensor& b) { return sum_.addmm_(a, b, /*beta=*/std::exchange(beta_, 1)); }

 private:
  Tensor sum_;
  int beta_;
};

// Where the gradient of a matrix goes, or that of several whose buffers lie end to end.
struct GradientTarget {
  GradientTarget(const Tensor& matrix, size_t input)
      : trains(matrix.requires_grad()), buffer(gradient_buffer(matrix)), input(input) {}

  // Takes in the next matrix too, if one product can serve both.
  bool extend(const GradientTarget& next) {
    if (!trains || !next.trains) return trains == next.trains;
    const Tensor both = end_to_end(buffer, next.buffer);
    if (both.defined()) buffer = both;
    return both.defined();
  }

  // Returns the f32 matrix to add the gradient to: the optimiser's buffer, or else a new one among `gradients`.
  Tensor sum(at::IntArrayRef shape, const Tensor& like, std::vector<Tensor>& gradients) const {
    return buffer.defined() ? buffer : gradients[input] = like.new_zeros(shape, at::kFloat);
  }

  bool trains;
  Tensor buffer;
  size_t input;
};

}  // namespace

// The products of a layer. Each covers one or more consecutive parts.
struct CudaBackend::LinearProducts {
  struct Base {
    Weight weight;
    Range columns;
    GradientTarget gradient;
    const LinearOverlap* overlap;
  };

  struct Shrink {
    Range rank;  // Its rows of the joined A, which are also its columns of u.
    GradientTarget gradient;
    Activation::Recipe input;  // Recomputes the adapter's input. Empty if that is x.
    size_t part;
    bool input_needs_gradient;
  };

  // The gradients of B for parts of one shape are a batched product.
  struct Expand {
    Range columns, rank;  // The first part's.
    double scale;
    GradientTarget gradient;
    int64_t parts = 1;
  };

  explicit LinearProducts(const std::vector<LinearPart>& parts) {
    for (size_t i = 0; i < parts.size(); ++i) {
      const Range columns{std::exchange(width, width + parts[i].weight.out), parts[i].weight.out};
      add_base(parts[i], i, columns);
      if (!parts[i].a.defined()) continue;
      const Range own_rank{std::exchange(rank, rank + parts[i].a.size(0)), parts[i].a.size(0)};
      add_shrink(parts[i], i, own_rank);
      add_expand({columns, own_rank, parts[i].scale, {parts[i].b, input_index(i, kB)}});
    }
  }

  void add_base(const LinearPart& part, size_t index, Range columns) {
    const GradientTarget gradient(part.weight.values, input_index(index, kWeight));
    const Tensor both = bases.empty() ? Tensor() : end_to_end(bases.back().weight, part.weight);
    if (!both.defined() || !bases.back().gradient.extend(gradient))
      return bases.push_back({part.weight, columns, gradient, part.overlap});
    bases.back().weight = Weight::of(both);
    bases.back().columns.count += columns.count;
  }

  void add_shrink(const LinearPart& part, size_t index, Range own_rank) {
    const GradientTarget gradient(part.a, input_index(index, kA));
    if (part.adapter_input) {
      shrinks.push_back(
          {own_rank, gradient, part.adapter_input->keep(), index, needs_gradient(part.adapter_input->value)});
    } else if (!shrinks.empty() && !shrinks.back().input && shrinks.back().gradient.extend(gradient)) {
      shrinks.back().rank.count += own_rank.count;
    } else {
      shrinks.push_back({own_rank, gradient, {}, index, false});
    }
  }

  void add_expand(const Expand& next) {
    if (!expands.empty()) {
      Expand& last = expands.back();
      const bool is_alike = last.columns.count == next.columns.count && last.rank.count == next.rank.count &&
                            last.scale == next.scale &&
                            last.columns.first + last.parts * last.columns.count == next.columns.first;
      if (is_alike && last.gradient.extend(next.gradient)) {
        ++last.parts;
        return;
      }
    }
    expands.push_back(next);
  }

  int64_t width = 0, rank = 0;
  std::vector<Base> bases;
  std::vector<Shrink> shrinks;
  std::vector<Expand> expands;
};

struct CudaBackend::SavedLinear {
  LinearProducts products;
  Activation::Recipe x;
  bool x_needs_gradient = false;
  size_t inputs = 0;
  JoinedFactors factors;
  Tensor u;
};

void CudaBackend::add_product(const Tensor& sum, const Tensor& a, const Tensor& b, double scale) const {
  if (sum.numel() > 0 && a.size(-1) > 0) platform_->add_product(WideProduct::of(sum, a, b, scale));
}

std::vector<JoinedFactors> CudaBackend::join_factors(std::span<const std::vector<LinearPart>> layers) const {
  std::vector<JoinedFactors> joined;
  std::vector<gpu::PlaceFactor> jobs;
  std::vector<Tensor> sources;  // They must live until the launch.
  const auto place = [&](const Tensor& factor, double scale, const Tensor& rows, int64_t first_column) {
    jobs.push_back({.from = floats(sources.emplace_back(plain(factor))),
                    .to = address(rows),
                    .rows = static_cast<int>(rows.size(0)),
                    .width = static_cast<int>(rows.size(1)),
                    .first_column = static_cast<int>(first_column),
                    .columns = factor.defined() ? static_cast<int>(factor.size(1)) : 0,
                    .scale = static_cast<float>(scale)});
  };
  for (const std::vector<LinearPart>& parts : layers) {
    int64_t width = 0, rank = 0;
    for (const LinearPart& part : parts) {
      width += part.weight.out;
      rank += part.a.defined() ? part.a.size(0) : 0;
    }
    const auto [a, b] = joined.emplace_back(
        JoinedFactors{at::empty({rank, parts[0].weight.in}, activations()), at::empty({width, rank}, activations())});
    width = rank = 0;
    for (const LinearPart& part : parts) {
      place(part.b, part.scale, b.narrow(0, width, part.weight.out), rank);
      width += part.weight.out;
      if (!part.a.defined()) continue;
      place(part.a, 1, a.narrow(0, rank, part.a.size(0)), 0);
      rank += part.a.size(0);
    }
  }
  launch(&gpu::Kernels::place_factors, type_of(activations().dtype().toScalarType()), jobs);
  return joined;
}

Tensor CudaBackend::linear(const Activation& x, const std::vector<LinearPart>& parts) const {
  if (!has(Operation::kLinear)) return Backend::linear(x, parts);
  const Tensor in = data_of(x.value);
  std::vector<Tensor> inputs = {x.value};
  for (const LinearPart& part : parts) {
    inputs.insert(inputs.end(),
                  {part.weight.values, part.a, part.b, part.adapter_input ? part.adapter_input->value : Tensor()});
  }
  SavedLinear saved{LinearProducts(parts), x.keep(), needs_gradient(x.value), inputs.size()};
  const LinearProducts& products = saved.products;
  const bool is_adapted = products.rank > 0;
  if (is_adapted) {
    saved.factors = parts[0].joined != nullptr ? *parts[0].joined : join_factors(std::span(&parts, 1))[0];
    saved.u = in.new_empty({in.size(0), products.rank});
    for (const LinearProducts::Shrink& each : products.shrinks) {
      const Tensor input = each.input ? data_of(inputs[input_index(each.part, kAdapterInput)]) : in;
      ProductSum(columns_of(saved.u, each.rank))
          .add(input, saved.factors.a.narrow(0, each.rank.first, each.rank.count).t());
    }
  }

  const Tensor y = in.new_empty({in.size(0), products.width});
  if (const LinearOverlap* overlap = parts[0].overlap; overlap != nullptr && overlap->pieces > 1 && parts.size() == 1) {
    const Tensor matrix = matrix_of(parts[0].weight, in.scalar_type());
    const int64_t step = kernels::round_up(kernels::ceil_div(products.width, overlap->pieces), kPieceColumns);
    for (int64_t first = 0; first < products.width; first += step) {
      const Tensor columns = y.slice(1, first, first + step);
      ProductSum piece(same_shape(columns));
      if (is_adapted) piece.add(saved.u, saved.factors.b.slice(0, first, first + step).t());
      overlap->on_piece(piece.add(in, matrix.slice(0, first, first + step).t()), columns);
    }
  } else {
    if (is_adapted) ProductSum(y).add(saved.u, saved.factors.b.t());
    for (const LinearProducts::Base& each : products.bases)
      ProductSum(columns_of(y, each.columns), is_adapted).add(in, matrix_of(each.weight, in.scalar_type()).t());
  }
  return differentiable(
      y, inputs, [this, saved = std::move(saved)](const Tensor& d_y) { return linear_backward(plain(d_y), saved); });
}

std::vector<Tensor> CudaBackend::linear_backward(const Tensor& d_y, const SavedLinear& saved) const {
  const LinearProducts& products = saved.products;
  const int64_t in = products.bases[0].weight.in;
  std::vector<Tensor> gradients(saved.inputs);
  if (saved.x_needs_gradient) gradients[0] = d_y.new_empty({d_y.size(0), in});
  ProductSum d_x(gradients[0]);
  Tensor recomputed_x;
  const auto x = [&] { return recomputed_x.defined() ? recomputed_x : recomputed_x = saved.x(); };

  for (const auto& [columns, rank, scale, gradient, parts] : products.expands) {
    if (!gradient.trains) continue;
    // Views the parts' columns of a matrix as [parts, tokens, columns].
    const auto by_part = [count = parts](const Tensor& matrix, Range first) {
      return matrix.narrow(1, first.first, count * first.count).unflatten(1, {count, first.count}).transpose(0, 1);
    };
    const Tensor sum =
        gradient.sum({columns.count, rank.count}, d_y, gradients).view({parts, columns.count, rank.count});
    add_product(sum, by_part(d_y, columns).mT(), by_part(saved.u, rank), scale);
  }
  const Tensor all_d_u = products.rank > 0 ? d_y.mm(saved.factors.b) : Tensor();
  for (const auto& [rank, gradient, input, part, input_needs_gradient] : products.shrinks) {
    const Tensor d_u = columns_of(all_d_u, rank), a = saved.factors.a.narrow(0, rank.first, rank.count);
    if (gradient.trains) add_product(gradient.sum(a.sizes(), d_y, gradients), d_u.t(), input ? input() : x());
    if (input_needs_gradient) gradients[input_index(part, kAdapterInput)] = d_u.mm(a);
    if (!input && saved.x_needs_gradient) d_x.add(d_u, a);
  }

  for (const auto& [weight, columns, gradient, overlap] : products.bases) {
    const Tensor d_out = columns_of(d_y, columns);
    if (saved.x_needs_gradient) d_x.add(d_out, matrix_of(weight, d_y.scalar_type()));
    if (!gradient.trains) continue;
    const auto add = [this, sum = gradient.sum(weight.values.sizes(), d_y, gradients),
                      left = (weight.transposed ? x() : d_out).t(),
                      right = weight.transposed ? d_out : x()] { add_product(sum, left, right); };
    if (gradient.buffer.defined() && overlap != nullptr && overlap->postpone) {
      overlap->postpone(add);
    } else {
      add();
    }
  }
  return gradients;
}

}  // namespace graft::ops::cuda
