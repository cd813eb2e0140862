// CpuBackend's operations for a mixture of experts. The products of all the experts go to the threads as one list. Each
// expert's are those of linear.cpp, except that its weights share one A, and that B is read transposed.
#include <ATen/ops/index_select.h>
#include <ATen/ops/mul.h>

#include "kernels/cpu/elementwise.h"
#include "ops/autograd.h"
#include "ops/cpu/backend.h"
#include "ops/cpu/views.h"

namespace graft::ops {
namespace {

// grouped_linear's autograd inputs are these, and then the weights of each expert that has rows.
enum GroupedInput { kRows, kStackedA, kStackedB, kGroupedInputs };

// Calls visit(expert, its rows) for each expert that has any.
template <class Visit>
void for_each_expert(const GroupedLinear& layer, const Visit& visit) {
  const std::vector<int64_t> rows = layer.rows();
  int64_t first = 0;
  for (int64_t expert = 0; expert < std::ssize(rows); first += rows[expert++]) {
    if (rows[expert] > 0) visit(expert, Range{first, rows[expert]});
  }
}

cpu::Matrix view_rows(const Tensor& matrix, Range rows) { return view(matrix).slice_rows(rows.first, rows.count); }

// One expert's [rank, in] in a stacked A.
cpu::Matrix part_of_a(const Tensor& a, int64_t expert, int64_t rank) { return view(a).slice_rows(expert * rank, rank); }

// One expert's [rank, out] in the transpose of a stacked B, where the experts' rows alternate.
cpu::Matrix part_of_transposed_b(const Tensor& b, int64_t expert, int64_t rank) {
  return {view(b).row(expert), rank, b.size(1), b.numel() / rank};
}

}  // namespace

Activation CpuBackend::dispatch(const Activation& x, const Dispatch& dispatch) const {
  const auto gather = [this, tokens = dispatch.tokens](const Tensor& in) {
    Tensor y = empty({tokens.numel(), in.size(1)});
    return at::index_select_out(y, data_of(in), 0, tokens);
  };
  const auto backward = [this, dispatch](const Tensor& d_y) { return std::vector{combine(d_y, dispatch)}; };
  return {differentiable(gather(x.value), {x.value}, backward), [gather, input = x.keep()] { return gather(input()); }};
}

Tensor CpuBackend::combine(const Tensor& x, const Dispatch& dispatch) const {
  const Tensor in = data_of(x).contiguous();
  const Tensor sum = empty({dispatch.rows.size(0), x.size(1)});
  cpu::sum_chosen_rows(context_, view(in), dispatch.rows.data_ptr<int64_t>(), dispatch.rows.size(1), view(sum));
  return differentiable(
      sum, {x}, [this, dispatch](const Tensor& d_sum) { return std::vector{this->dispatch(d_sum, dispatch).value}; });
}

Activation CpuBackend::scale_rows(const Activation& x, const Tensor& factors) const {
  const auto multiply = [this](const Tensor& left, const Tensor& right) {
    Tensor y = empty(left.sizes());
    return at::mul_out(y, data_of(left), right);
  };
  const Tensor plain = data_of(factors);
  const auto backward = [multiply, input = x.keep(), plain](const Tensor& d_y) {
    const Tensor d_factors = multiply(d_y, input()).sum(1, /*keepdim=*/true);
    return std::vector{multiply(d_y, plain), d_factors};
  };
  return {differentiable(multiply(x.value, plain), {x.value, factors}, backward),
          [multiply, input = x.keep(), plain] { return multiply(input(), plain); }};
}

Tensor CpuBackend::transposed(const Tensor& matrix) const {
  Tensor result = empty({matrix.size(1), matrix.size(0)}).zero_();
  cpu::add_transposed(context_, view(matrix), view(result));
  return result;
}

Tensor CpuBackend::grouped_linear(const Activation& x, const GroupedLinear& layer) const {
  const int64_t rank = layer.a.defined() ? layer.a.size(0) / layer.ends.numel() : 0;
  int64_t width = 0;
  for (const Weight& weight : layer.weights[0]) width += weight.out;
  const Tensor y = empty({x.value.size(0), width});
  const Tensor u = rank > 0 ? empty({x.value.size(0), rank}) : Tensor();
  const Tensor b = rank > 0 ? transposed(layer.b) : Tensor();

  std::vector<Tensor> inputs = {x.value, layer.a, layer.b};
  std::vector<cpu::Product> shrink, expand;
  for_each_expert(layer, [&](int64_t expert, Range rows) {
    const cpu::ConstMatrix in = view_rows(x.value, rows);
    if (rank > 0) {
      shrink.push_back({view_rows(u, rows),
                        {{.a = in,
                          .b = cpu::Stored::of(part_of_a(layer.a, expert, rank)),
                          .transpose_b = true,
                          .alpha = static_cast<float>(layer.scale),
                          .arithmetic = arithmetic_.shrink_forward}}});
    }
    int64_t column = 0;
    for (const Weight& weight : layer.weights[expert]) {
      expand.push_back({view_rows(y, rows).slice_columns(column, weight.out),
                        {{.a = in,
                          .b = stored(weight),
                          .transpose_b = !weight.transposed,
                          .arithmetic = forward_in(weight),
                          .prepared = prepared_forward(weight)}}});
      if (rank > 0) {
        const cpu::Matrix own_b = part_of_transposed_b(b, expert, rank).slice_columns(column, weight.out);
        expand.back().terms.push_back(
            {.a = view_rows(u, rows), .b = cpu::Stored::of(own_b), .arithmetic = arithmetic_.expand_forward});
      }
      inputs.push_back(weight.values);
      column += weight.out;
    }
  });
  cpu::multiply(context_, shrink, expand);

  GroupedLinear saved = layer;
  saved.a = outside_graph(layer.a);
  saved.b = outside_graph(layer.b);
  return differentiable(y, inputs, [this, input = x.keep(), u, saved = std::move(saved)](const Tensor& d_y) {
    return grouped_linear_backward(d_y.contiguous(), input(), u, saved);
  });
}

std::vector<Tensor> CpuBackend::grouped_linear_backward(const Tensor& d_y, const Tensor& x, const Tensor& u,
                                                        const GroupedLinear& layer) const {
  const int64_t rank = u.defined() ? u.size(1) : 0;
  std::vector<Tensor> gradients(kGroupedInputs);
  const Tensor d_x = gradients[kRows] = empty(x.sizes());
  // Returns the tensor to add a parameter's gradient to: the optimiser's buffer, or else a new `gradient`.
  const auto sum_for = [this](const Tensor& parameter, Tensor& gradient) {
    const Tensor buffer = gradient_buffer(parameter);
    return buffer.defined() ? buffer : gradient = empty(parameter.sizes()).zero_();
  };
  const auto accumulating = [this](cpu::Matrix sum, cpu::ConstMatrix left, cpu::ConstMatrix right) {
    cpu::Product product = gradient_product(sum, left, right, arithmetic_.weight_gradients);
    product.accumulate = true;
    return product;
  };
  Tensor b, d_u, d_a, d_b;  // B and its gradient are transposed.
  if (rank > 0) {
    b = transposed(layer.b);
    d_u = empty(u.sizes());
    d_a = sum_for(layer.a, gradients[kStackedA]);
    d_b = empty(b.sizes()).zero_();
  }

  std::vector<cpu::Product> first, second;  // The second list reads d_u, which the first computes.
  for_each_expert(layer, [&](int64_t expert, Range rows) {
    const cpu::ConstMatrix in = view_rows(x, rows), d_out = view_rows(d_y, rows);
    cpu::Product of_x{view_rows(d_x, rows)};
    int64_t column = 0;
    for (const Weight& weight : layer.weights[expert]) {
      const cpu::ConstMatrix d_part = d_out.slice_columns(column, weight.out);
      of_x.terms.push_back({.a = d_part,
                            .b = stored(weight),
                            .transpose_b = weight.transposed,
                            .arithmetic = backward_in(weight),
                            .prepared = prepared_backward(weight)});
      Tensor& d_weight = gradients.emplace_back();
      if (weight.values.requires_grad()) {
        const cpu::Matrix sum = view(sum_for(weight.values, d_weight));
        first.push_back(weight.transposed ? accumulating(sum, in, d_part) : accumulating(sum, d_part, in));
      }
      column += weight.out;
    }
    if (rank > 0) {
      const cpu::Matrix own_d_u = view_rows(d_u, rows);
      first.push_back({own_d_u,
                       {{.a = d_out,
                         .b = cpu::Stored::of(part_of_transposed_b(b, expert, rank)),
                         .transpose_b = true,
                         .alpha = static_cast<float>(layer.scale),
                         .arithmetic = arithmetic_.shrink_backward}}});
      first.push_back(accumulating(part_of_transposed_b(d_b, expert, rank), view_rows(u, rows), d_out));
      second.push_back(accumulating(part_of_a(d_a, expert, rank), own_d_u, in));
      of_x.terms.push_back({.a = own_d_u,
                            .b = cpu::Stored::of(part_of_a(layer.a, expert, rank)),
                            .arithmetic = arithmetic_.expand_backward});
    }
    second.push_back(std::move(of_x));
  });
  cpu::multiply(context_, first, second);
  if (rank > 0) cpu::add_transposed(context_, view(d_b), view(sum_for(layer.b, gradients[kStackedB])));
  return gradients;
}

}  // namespace graft::ops
