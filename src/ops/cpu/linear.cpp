// CpuBackend's linear layer with LoRA, forward and backward. x' is the adapter's input: x, or x after dropout. The
// forward pass stores only u = scale * x' Aᵀ:
//   y = x Wᵀ + u Bᵀ      d_u = scale * d_y B      d_x = d_y W + d_u A
//   d_A = d_uᵀ x'        d_B = d_yᵀ u             d_W = d_yᵀ x
#include "kernels/cpu/elementwise.h"
#include "kernels/cpu/matmul.h"
#include "ops/autograd.h"
#include "ops/cpu/backend.h"
#include "ops/cpu/views.h"

namespace graft::ops {

// What the forward pass keeps for the backward pass.
struct SavedLinear {
  struct Part {
    Weight weight;
    Tensor a, b, u;
    Tensor a_gradient, b_gradient;  // The optimiser's gradient buffers for A and B, if both have one.
    float scale = 1;
    int64_t column = 0;                // The first column of this part's output in y.
    Activation::Recipe adapter_input;  // Recomputes x'. Empty if x' is x.
    const LinearOverlap* overlap = nullptr;
  };

  Activation::Recipe x;
  bool x_needs_gradient = false;
  std::vector<Part> parts;
};

namespace {

// The autograd inputs are x and then these four for each part.
enum Input { kWeight, kA, kB, kAdapterInput, kInputsInPart };

// Restricts `product` to the output columns from `first` on, as many as `piece` has, and makes it write to `piece`.
cpu::Product piece_of(cpu::Product product, int64_t first, const Tensor& piece) {
  product.c = view(piece);
  for (cpu::Term& term : product.terms) {
    term.prepared = term.prepared.from_column(first);
    term.b = term.transpose_b ? term.b.slice_rows(first, piece.size(1)) : term.b.slice_columns(first, piece.size(1));
  }
  return product;
}

}  // namespace

Tensor CpuBackend::linear(const Activation& x, const std::vector<LinearPart>& parts) const {
  const int64_t tokens = x.value.size(0);
  int64_t width = 0;
  for (const LinearPart& part : parts) width += part.weight.out;
  const Tensor y = empty({tokens, width});

  SavedLinear saved{x.keep(), needs_gradient(x.value)};
  std::vector<Tensor> inputs = {x.value};
  std::vector<cpu::Product> shrink;
  std::vector<cpu::Product> expand;
  int64_t column = 0;
  for (const LinearPart& part : parts) {
    const Weight& weight = part.weight;
    auto& kept = saved.parts.emplace_back(SavedLinear::Part{.weight = weight,
                                                            .a = outside_graph(part.a),
                                                            .b = outside_graph(part.b),
                                                            .scale = static_cast<float>(part.scale),
                                                            .column = column,
                                                            .overlap = part.overlap});
    expand.push_back({view(y).slice_columns(column, weight.out),
                      {{.a = view(x.value),
                        .b = stored(weight),
                        .transpose_b = !weight.transposed,
                        .arithmetic = forward_in(weight),
                        .prepared = prepared_forward(weight)}}});
    const Tensor adapter_input = part.adapter_input ? part.adapter_input->value : Tensor();
    if (part.a.defined()) {
      if (gradient_buffer(part.a).defined() && gradient_buffer(part.b).defined()) {
        kept.a_gradient = gradient_buffer(part.a);
        kept.b_gradient = gradient_buffer(part.b);
      }
      if (part.adapter_input) kept.adapter_input = part.adapter_input->keep();
      kept.u = empty({tokens, part.a.size(0)});
      const auto input = view(part.adapter_input ? adapter_input : x.value);
      shrink.push_back({view(kept.u),
                        {{.a = input,
                          .b = stored(part.a),
                          .transpose_b = true,
                          .alpha = kept.scale,
                          .arithmetic = arithmetic_.shrink_forward}}});
      expand.back().terms.push_back(
          {.a = view(kept.u), .b = stored(part.b), .transpose_b = true, .arithmetic = arithmetic_.expand_forward});
    }
    // When the gradients of A and B go straight to the optimiser's buffers, autograd needn't track them. That holds
    // only if x needs a gradient, since otherwise autograd would never call this operation's backward pass.
    const bool bypasses = kept.a_gradient.defined() && saved.x_needs_gradient;
    inputs.insert(inputs.end(),
                  {weight.values, bypasses ? Tensor() : part.a, bypasses ? Tensor() : part.b, adapter_input});
    column += weight.out;
  }
  if (const LinearOverlap* overlap = parts[0].overlap; overlap != nullptr && overlap->pieces > 1 && parts.size() == 1) {
    cpu::multiply(context_, shrink);
    const int64_t step = kernels::round_up(kernels::ceil_div(width, overlap->pieces), cpu::kSliceColumns);
    for (int64_t first = 0; first < width; first += step) {
      const Tensor piece = empty({tokens, std::min(step, width - first)});
      cpu::multiply(context_, piece_of(expand[0], first, piece));
      overlap->on_piece(piece, y.narrow(1, first, piece.size(1)));
    }
  } else {
    cpu::multiply(context_, shrink, expand);
  }
  return differentiable(y, inputs, [this, saved = std::move(saved)](const Tensor& d_y) {
    return linear_backward(d_y.contiguous(), saved);
  });
}

std::vector<Tensor> CpuBackend::linear_backward(const Tensor& d_y, const SavedLinear& saved) const {
  const int64_t tokens = d_y.size(0);
  const int64_t in = saved.parts.front().weight.in;
  std::vector<Tensor> gradients(1 + kInputsInPart * saved.parts.size());
  const cpu::Arithmetic of_gradients = arithmetic_.weight_gradients;
  std::vector<Tensor> adapter_inputs;
  std::vector<Arena::Buffer<float>> scratch;
  const auto scratch_matrix = [&](int64_t rows, int64_t columns) {
    return cpu::Matrix{scratch.emplace_back(arena_->make<float>(rows * columns)).get(), rows, columns, columns};
  };
  std::vector<std::pair<cpu::Matrix, cpu::Matrix>> transposed_d_b_and_totals;
  Tensor recomputed_x;
  const auto x = [&] { return view(recomputed_x.defined() ? recomputed_x : recomputed_x = saved.x()); };

  std::vector<cpu::Product> first;   // These products read d_y, and can run at once.
  std::vector<cpu::Product> second;  // These products may read d_u, which `first` computes.
  std::vector<cpu::Term> d_x;
  Tensor* d_part = &gradients[1];
  for (const SavedLinear::Part& part : saved.parts) {
    const Weight& weight = part.weight;
    const cpu::ConstMatrix d_out = view(d_y).slice_columns(part.column, weight.out);
    d_x.push_back({.a = d_out,
                   .b = stored(weight),
                   .transpose_b = weight.transposed,
                   .arithmetic = backward_in(weight),
                   .prepared = prepared_backward(weight)});
    // Returns the product for d_W, in the layout that the weight is stored in.
    const auto weight_gradient = [&](const Tensor& into) {
      return weight.transposed ? gradient_product(view(into), x(), d_out, of_gradients)
                               : gradient_product(view(into), d_out, x(), of_gradients);
    };
    if (const Tensor sum = gradient_buffer(weight.values); sum.defined()) {
      cpu::Product product = weight_gradient(sum);
      product.accumulate = true;
      if (part.overlap != nullptr && part.overlap->postpone) {
        part.overlap->postpone(
            [this, product, operands = std::pair(d_y, recomputed_x)] { cpu::multiply(context_, product); });
      } else {
        first.push_back(std::move(product));
      }
    } else if (weight.values.requires_grad()) {
      d_part[kWeight] = empty(weight.values.sizes());
      first.push_back(weight_gradient(d_part[kWeight]));
    }
    if (part.a.defined()) {
      const bool has_buffers = part.a_gradient.defined();
      if (!has_buffers) {
        d_part[kA] = empty(part.a.sizes()).zero_();
        d_part[kB] = empty(part.b.sizes()).zero_();
      }
      const int64_t rank = part.a.size(0);
      const cpu::Matrix d_u = scratch_matrix(tokens, rank);
      first.push_back(
          {d_u, {{.a = d_out, .b = stored(part.b), .alpha = part.scale, .arithmetic = arithmetic_.shrink_backward}}});
      // d_B is computed transposed, as uᵀ d_y, so that the wide operand d_y is read along its rows.
      transposed_d_b_and_totals.emplace_back(scratch_matrix(rank, weight.out),
                                             view(has_buffers ? part.b_gradient : d_part[kB]));
      first.push_back(gradient_product(transposed_d_b_and_totals.back().first, view(part.u), d_out, of_gradients));
      const auto input = part.adapter_input ? view(adapter_inputs.emplace_back(part.adapter_input())) : x();
      second.push_back(gradient_product(view(has_buffers ? part.a_gradient : d_part[kA]), d_u, input, of_gradients));
      second.back().accumulate = true;
      const cpu::Term through_a{.a = d_u, .b = stored(part.a), .arithmetic = arithmetic_.expand_backward};
      if (part.adapter_input) {
        d_part[kAdapterInput] = empty({tokens, in});
        second.push_back({view(d_part[kAdapterInput]), {through_a}});
      } else {
        d_x.push_back(through_a);
      }
    }
    d_part += kInputsInPart;
  }
  if (saved.x_needs_gradient) {
    gradients[0] = empty({tokens, in});
    // d_x goes last, because the other products read x, which has just been recomputed and is still in the cache.
    second.push_back({view(gradients[0]), std::move(d_x)});
  }
  cpu::multiply(context_, first, second);
  for (const auto& [d_b, sum] : transposed_d_b_and_totals) cpu::add_transposed(context_, d_b, sum);
  return gradients;
}

}  // namespace graft::ops
