// CpuBackend's operations that take one or two passes over each row: norms, activations, dropout and RoPE. They cost
// about 1% of a product with a weight, so most store only their input and return a recipe that recomputes their result.
#include "kernels/cpu/activation.h"
#include "kernels/cpu/elementwise.h"
#include "kernels/cpu/norm.h"
#include "ops/autograd.h"
#include "ops/cpu/backend.h"
#include "ops/cpu/views.h"

namespace graft::ops {
namespace {

cpu::Norm kernel_norm(const Norm& norm) {
  return {norm.kind, floats(norm.gain), floats(norm.bias), static_cast<float>(norm.epsilon)};
}

Tensor bias_gradient(const cpu::Context& context, bool trains, const Tensor& d_y) {
  if (!trains) return {};
  Tensor sums = at::empty({d_y.size(1)}, at::kFloat);
  cpu::column_sums(context, view(d_y), floats(sums));
  return sums;
}

// Caches the recipe's result, for a value that two consecutive backward steps of a stage both need.
Activation::Recipe memoized(Activation::Recipe recipe) {
  return [recipe = std::move(recipe), value = std::make_shared<Tensor>()] {
    return value->defined() ? *value : *value = recipe();
  };
}

}  // namespace

Activation CpuBackend::scale_shift(const Tensor& x, const Tensor& scale, const Tensor& shift) const {
  const auto apply = [this, factors = data_of(scale), offsets = data_of(shift)](const Tensor& in) {
    Tensor out = empty(in.sizes());
    cpu::scale_columns(context_, view(in), floats(factors), floats(offsets), view(out));
    return out;
  };
  const Tensor kept = needs_gradient(scale) ? data_of(x) : Tensor();
  const auto backward = [this, kept, factors = data_of(scale),
                         shift_trains = needs_gradient(shift)](const Tensor& d_y) {
    const Tensor d_out = d_y.contiguous();
    const Tensor d_x = factors.defined() ? empty(d_out.sizes()) : d_out;
    const Tensor d_scale = kept.defined() ? at::empty(factors.sizes(), at::kFloat) : Tensor();
    if (factors.defined())
      cpu::scale_columns_backward(context_, view(kept), floats(factors), view(d_out), view(d_x), floats(d_scale));
    return std::vector{d_x, d_scale, bias_gradient(context_, shift_trains, d_out)};
  };
  const Tensor y = differentiable(apply(x), {x, scale, shift}, backward);
  if (!kept.defined()) return y;
  return {y, memoized([apply, kept] { return apply(kept); })};
}

Activation CpuBackend::norm(const Tensor& x, const Norm& norm) const {
  const auto forward = [this, in = data_of(x), norm] {
    Tensor y = empty(in.sizes());
    cpu::norm_forward(context_, kernel_norm(norm), view(in), view(y));
    return y;
  };
  const auto backward = [this, in = data_of(x), norm, bias_trains = needs_gradient(norm.bias)](const Tensor& d_y) {
    const Tensor d_out = d_y.contiguous();
    const Tensor d_x = empty(in.sizes());
    const Tensor d_gain = norm.gain.requires_grad() ? empty(norm.gain.sizes()) : Tensor();
    cpu::norm_backward(context_, kernel_norm(norm), view(in), view(d_out), view(d_x), floats(d_gain));
    return std::vector{d_x, d_gain, bias_gradient(context_, bias_trains, d_out)};
  };
  return {differentiable(forward(), {x, norm.gain, norm.bias}, backward), forward};
}

Tensor CpuBackend::head_norm(const Tensor& qkv, const Heads& heads, const Norm& query, const Norm& key) const {
  TORCH_INTERNAL_ASSERT(!query.bias.defined() && !key.bias.defined());
  const auto of_head = [heads](const Tensor& packed, int64_t head) {
    return view(packed).slice_columns(head * heads.size, heads.size);
  };
  const auto with_values_of = [this, first = heads.query_width() + heads.key_width()](const Tensor& packed) {
    Tensor copy = empty(packed.sizes());
    copy.slice(1, first).copy_(packed.slice(1, first));
    return copy;
  };
  const int64_t count = heads.query + heads.key_value;
  const Tensor in = data_of(qkv);
  const Tensor out = with_values_of(in);
  for (int64_t head = 0; head < count; ++head)
    cpu::norm_forward(context_, kernel_norm(head < heads.query ? query : key), of_head(in, head), of_head(out, head));

  const auto backward = [=, this](const Tensor& d_y) -> std::vector<Tensor> {
    const Tensor d_out = d_y.contiguous();
    const Tensor d_in = with_values_of(d_out);
    const Tensor d_gains =
        query.gain.requires_grad() || key.gain.requires_grad() ? empty({count, heads.size}) : Tensor();
    for (int64_t head = 0; head < count; ++head) {
      cpu::norm_backward(context_, kernel_norm(head < heads.query ? query : key), of_head(in, head),
                         of_head(d_out, head), of_head(d_in, head),
                         d_gains.defined() ? view(d_gains).row(head) : nullptr);
    }
    if (!d_gains.defined()) return {d_in};
    return {d_in, d_gains.slice(0, 0, heads.query).sum(0), d_gains.slice(0, heads.query).sum(0)};
  };
  return differentiable(out, {qkv, query.gain, key.gain}, backward);
}

Activation CpuBackend::activate(const Activation& x, kernels::Nonlinearity function, bool gated) const {
  const auto apply = [this, function, gated](const Tensor& in) {
    Tensor y = empty({in.size(0), in.size(1) / (gated ? 2 : 1)});
    cpu::activation_forward(context_, function, view(in), view(y));
    return y;
  };
  const auto backward = [this, function, input = x.keep()](const Tensor& d_y) {
    const Tensor in = input();
    const Tensor d_x = empty(in.sizes());
    cpu::activation_backward(context_, function, view(in), view(d_y.contiguous()), view(d_x));
    return std::vector{d_x};
  };
  return {differentiable(apply(x.value), {x.value}, backward), [apply, input = x.keep()] { return apply(input()); }};
}

Activation CpuBackend::dropout(const Activation& x, const Dropout& dropout) const {
  if (dropout.probability == 0) return x;
  const auto apply = [this, dropout](const Tensor& in) {
    Tensor out = empty(in.sizes());
    cpu::dropout(context_, view(dropout), view(in.contiguous()), view(out));
    return out;
  };
  return {differentiable(apply(x.value), {x.value}, [apply](const Tensor& d_y) { return std::vector{apply(d_y)}; }),
          [apply, input = x.keep()] { return apply(input()); }};
}

Activation CpuBackend::side_by_side(const std::vector<Activation>& parts) const {
  std::vector<Tensor> inputs;
  std::vector<Activation::Recipe> recipes;
  std::vector<int64_t> widths;
  for (const Activation& part : parts) {
    inputs.push_back(part.value);
    recipes.push_back(part.keep());
    widths.push_back(part.value.size(1));
  }
  const auto join = [this, widths](const std::vector<Tensor>& values) {
    Tensor joined = empty({values[0].size(0), c10::sum_integers(widths)});
    const auto columns = joined.split_with_sizes(widths, 1);
    for (size_t i = 0; i < values.size(); ++i) columns[i].copy_(data_of(values[i]));
    return joined;
  };
  const auto backward = [widths](const Tensor& d_y) { return d_y.split_with_sizes(widths, 1); };
  return {differentiable(join(inputs), inputs, backward), [join, recipes] {
            std::vector<Tensor> values(recipes.size());
            std::ranges::transform(recipes, values.begin(), [](const Activation::Recipe& recipe) { return recipe(); });
            return join(values);
          }};
}

Tensor CpuBackend::add(const Tensor& a, const Tensor& b) const {
  const Tensor sum = empty(a.sizes());
  cpu::add(context_, view(a.contiguous()), view(b.contiguous()), view(sum));
  return differentiable(sum, {a, b}, [](const Tensor& d_sum) { return std::vector{d_sum, d_sum}; });
}

Tensor CpuBackend::rope(const Tensor& qkv, const Heads& heads, const Tensor& rope_table) const {
  const auto rotate = [this, heads, rope_table](const Tensor& in, float direction) {
    Tensor out = empty(in.sizes());
    cpu::rope(context_, heads, view(rope_table), direction, view(in.contiguous()), view(out));
    return out;
  };
  return differentiable(rotate(qkv, 1), {qkv}, [rotate](const Tensor& d_y) { return std::vector{rotate(d_y, -1)}; });
}

}  // namespace graft::ops
