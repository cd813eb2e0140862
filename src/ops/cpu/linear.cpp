// With u = scale * x' Aᵀ, which is all that is stored:
//   y = x Wᵀ + u Bᵀ      d_u = scale * d_y B      d_x = d_y W + d_u A
//   d_A = d_uᵀ x'        d_B = d_yᵀ u             d_W = d_yᵀ x
#include "kernels/cpu/matmul.h"
#include "ops/autograd.h"
#include "ops/cpu/backend.h"
#include "ops/cpu/views.h"

namespace graft::ops {

struct SavedLinear {
  struct Part {
    Weight weight;
    Tensor a, b, u;
    float scale = 1;
    int64_t column = 0;                // Where its output starts.
    Activation::Recipe adapter_input;  // Empty if that is x.
    const LinearOverlap* overlap = nullptr;
  };

  Activation::Recipe x;
  bool x_needs_gradient = false;
  std::vector<Part> parts;
};

namespace {

// After x, each part has these inputs.
enum Input { kWeight, kA, kB, kAdapterInput, kInputsInPart };

cpu::Stored stored(const Tensor& matrix) { return cpu::Stored::of(view(matrix)); }

cpu::Product transposed_product(const Tensor& c, cpu::ConstMatrix a, cpu::ConstMatrix b) {
  return {view(c), {{.a = a, .transpose_a = true, .b = cpu::Stored::of(b)}}};
}

// d_W, in the layout that the weight is stored in.
cpu::Product weight_gradient(const Tensor& into, bool transposed, cpu::ConstMatrix d_y, cpu::ConstMatrix x) {
  return transposed ? transposed_product(into, x, d_y) : transposed_product(into, d_y, x);
}

// The same product, for the columns of its result that `piece` is to hold.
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
    auto& kept = saved.parts.emplace_back(SavedLinear::Part{
        weight, data_of(part.a), data_of(part.b), {}, static_cast<float>(part.scale), column, {}, part.overlap});
    expand.push_back({view(y).slice_columns(column, weight.out),
                      {{.a = view(x.value),
                        .b = stored(weight),
                        .transpose_b = !weight.transposed,
                        .arithmetic = forward_in(weight),
                        .prepared = prepared_forward(weight)}}});
    const Tensor adapter_input = part.adapter_input ? part.adapter_input->value : Tensor();
    if (part.a.defined()) {
      if (part.adapter_input) kept.adapter_input = part.adapter_input->keep();
      kept.u = empty({tokens, part.a.size(0)});
      const auto input = view(part.adapter_input ? adapter_input : x.value);
      shrink.push_back({view(kept.u), {{.a = input, .b = stored(part.a), .transpose_b = true, .alpha = kept.scale}}});
      expand.back().terms.push_back({.a = view(kept.u), .b = stored(part.b), .transpose_b = true});
    }
    inputs.insert(inputs.end(), {weight.values, part.a, part.b, adapter_input});
    column += weight.out;
  }
  cpu::multiply(context_, shrink);
  if (const LinearOverlap* overlap = parts[0].overlap; overlap != nullptr && overlap->pieces > 1 && parts.size() == 1) {
    const int64_t step = kernels::round_up(kernels::ceil_div(width, overlap->pieces), cpu::kSliceColumns);
    for (int64_t first = 0; first < width; first += step) {
      const Tensor piece = empty({tokens, std::min(step, width - first)});
      cpu::multiply(context_, piece_of(expand[0], first, piece));
      overlap->on_piece(piece, y.narrow(1, first, piece.size(1)));
    }
  } else {
    cpu::multiply(context_, expand);
  }
  return differentiable(y, inputs, [this, saved = std::move(saved)](const Tensor& d_y) {
    return linear_backward(d_y.contiguous(), saved);
  });
}

std::vector<Tensor> CpuBackend::linear_backward(const Tensor& d_y, const SavedLinear& saved) const {
  const int64_t tokens = d_y.size(0);
  const int64_t in = saved.parts.front().weight.in;
  std::vector<Tensor> gradients(1 + kInputsInPart * saved.parts.size());
  std::vector<Tensor> temporaries;
  Tensor recomputed_x;
  const auto x = [&] { return view(recomputed_x.defined() ? recomputed_x : recomputed_x = saved.x()); };

  std::vector<cpu::Product> first;   // These need only d_y.
  std::vector<cpu::Product> second;  // These need d_u too.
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
    if (const Tensor sum = gradient_buffer(weight.values); sum.defined()) {
      cpu::Product product = weight_gradient(sum, weight.transposed, d_out, x());
      product.accumulate = true;
      if (part.overlap != nullptr && part.overlap->postpone) {
        part.overlap->postpone(
            [this, product, operands = std::pair(d_y, recomputed_x)] { cpu::multiply(context_, product); });
      } else {
        first.push_back(std::move(product));
      }
    } else if (weight.values.requires_grad()) {
      d_part[kWeight] = empty(weight.values.sizes());
      first.push_back(weight_gradient(d_part[kWeight], weight.transposed, d_out, x()));
    }
    if (part.a.defined()) {
      const auto d_u = view(temporaries.emplace_back(empty(part.u.sizes())));
      first.push_back({d_u, {{.a = d_out, .b = stored(part.b), .alpha = part.scale}}});
      // As its transpose, so that the wide operand is the one read along its rows.
      const Tensor d_b = empty({part.b.size(1), weight.out});
      first.push_back(transposed_product(d_b, view(part.u), d_out));
      d_part[kB] = d_b.t();
      d_part[kA] = empty(part.a.sizes());
      const cpu::Term through_a{.a = d_u, .b = stored(part.a)};
      if (part.adapter_input) {
        second.push_back(transposed_product(d_part[kA], d_u, view(temporaries.emplace_back(part.adapter_input()))));
        d_part[kAdapterInput] = empty({tokens, in});
        second.push_back({view(d_part[kAdapterInput]), {through_a}});
      } else {
        second.push_back(transposed_product(d_part[kA], d_u, x()));
        d_x.push_back(through_a);
      }
    }
    d_part += kInputsInPart;
  }
  if (saved.x_needs_gradient) {
    gradients[0] = empty({tokens, in});
    // The largest goes first, and the small ones even out the threads.
    second.insert(second.begin(), {view(gradients[0]), std::move(d_x)});
  }
  cpu::multiply(context_, first);
  cpu::multiply(context_, second);
  return gradients;
}

}  // namespace graft::ops
