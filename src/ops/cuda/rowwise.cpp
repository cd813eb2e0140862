// CudaBackend's operations that take one pass over memory: norms, activations, dropout and RoPE. As on the CPU, most
// store only their input and return a recipe that recomputes their result.
#include "ops/autograd.h"
#include "ops/cuda/backend.h"
#include "ops/cuda/views.h"

namespace graft::ops::cuda {

struct CudaBackend::ColumnSums {
  Tensor d_scale, d_shift;
};

namespace {

Norm vectors_of(const Norm& norm) { return {norm.kind, plain(norm.gain), plain(norm.bias), norm.epsilon}; }

}  // namespace

CudaBackend::ColumnSums CudaBackend::column_sums(gpu::ColumnGradients work, bool of_scale, bool of_shift) const {
  const auto slices = [&](bool wanted) {
    if (!wanted) return Tensor();
    return at::empty({kernels::ceil_div(work.shape.rows, gpu::kSliceRows), work.shape.width},
                     activations().dtype(at::kFloat));
  };
  const Tensor d_scale = slices(of_scale);
  const Tensor d_shift = slices(of_shift);
  work.d_scale = floats(d_scale);
  work.d_shift = floats(d_shift);
  if (!of_scale) work.x = work.moments = nullptr;
  if (of_scale || of_shift || work.d_x != nullptr) launch(&gpu::Kernels::column_gradients, work);
  return {of_scale ? d_scale.sum(0) : d_scale, of_shift ? d_shift.sum(0) : d_shift};
}

Activation CudaBackend::scale_shift(const Tensor& x, const Tensor& scale, const Tensor& shift) const {
  if (!has(Operation::kScaleShift)) return Backend::scale_shift(x, scale, shift);
  const auto apply = [this, factors = plain(scale), offsets = plain(shift)](const Tensor& in) {
    Tensor y = same_shape(in);
    launch(&gpu::Kernels::scale_shift,
           gpu::ScaleShift{shape_of(in), address(in), floats(factors), floats(offsets), address(y)});
    return y;
  };
  const Tensor in = plain(x);
  const Tensor kept = needs_gradient(scale) ? in : Tensor();
  const auto backward = [this, kept, factors = plain(scale), of_shift = needs_gradient(shift)](const Tensor& d_y) {
    const Tensor d_out = plain(d_y);
    const Tensor d_x = factors.defined() ? same_shape(d_out) : Tensor();
    const auto [d_scale, d_shift] = column_sums({.shape = shape_of(d_out),
                                                 .d_y = address(d_out),
                                                 .x = address(kept),
                                                 .scale = floats(factors),
                                                 .d_x = address(d_x)},
                                                kept.defined(), of_shift);
    return std::vector{factors.defined() ? d_x : d_out, d_scale, d_shift};
  };
  const Tensor y = differentiable(apply(in), {x, scale, shift}, backward);
  if (!kept.defined()) return y;
  // The recipe caches its result, because two consecutive backward steps of a stage both need it.
  return {y, [apply, kept, cached = std::make_shared<Tensor>()] {
            return cached->defined() ? *cached : *cached = apply(kept);
          }};
}

gpu::Norm CudaBackend::view(const Tensor& x, const Norm& norm) const {
  return {shape_of(x), address(x), norm.kind, static_cast<float>(norm.epsilon), floats(norm.gain), floats(norm.bias)};
}

// Returns d_x, and the gradients of the gain and the bias with one value for each column of d_y. A row of d_y may hold
// several normalised rows side by side, as it does for heads.
std::vector<Tensor> CudaBackend::norm_backward(const gpu::Norm& norm, const Tensor& d_y, const Tensor& d_residual,
                                               bool of_gain, bool of_bias) const {
  TORCH_INTERNAL_ASSERT(type_of(d_y) == norm.shape.type &&
                        (!d_residual.defined() || d_residual.dtype() == d_y.dtype()));
  const Tensor d_x = same_shape(d_y);
  const Tensor moments = of_gain ? d_y.new_empty({norm.shape.rows, 2}, at::kFloat) : Tensor();
  launch(&gpu::Kernels::norm_backward,
         gpu::NormBackward{norm, address(d_y), address(d_x), address(d_residual), floats(moments)});
  const auto [d_gain, d_bias] = column_sums({.shape = shape_of(d_y),
                                             .d_y = address(d_y),
                                             .x = norm.x,
                                             .moments = floats(moments),
                                             .norm_width = norm.shape.width},
                                            of_gain, of_bias);
  return {d_x, d_gain, d_bias};
}

Activation CudaBackend::norm(const Tensor& x, const Norm& norm) const { return residual_norm(x, norm, {}); }

Stream CudaBackend::add_norm(const Tensor& a, const Tensor& b, const Norm& next) const {
  if (!has(Operation::kNorm) || a.dtype() != b.dtype()) return Backend::add_norm(a, b, next);
  const Tensor left = plain(a), right = plain(b);
  const Tensor sum = same_shape(a), normed = same_shape(a);
  const Norm vectors = vectors_of(next);
  launch(&gpu::Kernels::norm_forward,
         gpu::NormForward{view(left, vectors), address(normed), address(right), address(sum)});
  return {differentiable(sum, {a, b}, [](const Tensor& d_sum) { return std::vector{d_sum, d_sum}; }), normed};
}

Activation CudaBackend::residual_norm(const Tensor& x, const Norm& norm, const Residual& residual) const {
  if (!has(Operation::kNorm)) return Backend::norm(x, norm);
  const Tensor in = plain(x);
  const auto forward = [this, in, vectors = vectors_of(norm)] {
    Tensor y = same_shape(in);
    launch(&gpu::Kernels::norm_forward, gpu::NormForward{view(in, vectors), address(y)});
    return y;
  };
  const auto backward = [this, in, vectors = vectors_of(norm), take = residual.take_gradient,
                         of_gain = needs_gradient(norm.gain), of_bias = needs_gradient(norm.bias)](const Tensor& d_y) {
    return norm_backward(view(in, vectors), plain(d_y), take ? plain(take()) : Tensor(), of_gain, of_bias);
  };
  const Tensor y = residual.normed.defined() ? residual.normed : forward();
  return {differentiable(y, {x, norm.gain, norm.bias}, backward), forward};
}

Tensor CudaBackend::head_norm(const Tensor& qkv, const Heads& heads, const Norm& query, const Norm& key) const {
  const bool alike = query.kind == key.kind && query.epsilon == key.epsilon;
  if (!has(Operation::kHeadNorm) || !alike || query.bias.defined() || key.bias.defined())
    return Backend::head_norm(qkv, heads, query, key);
  const int64_t count = heads.query + 2 * heads.key_value;
  const auto work = [this, heads, rows = plain(qkv).view({qkv.size(0) * count, heads.size}),
                     of_queries = vectors_of(query), key_gain = plain(key.gain)] {
    gpu::Norm norm = view(rows, of_queries);
    norm.query_heads = static_cast<int>(heads.query);
    norm.key_heads = static_cast<int>(heads.key_value);
    norm.key_gain = floats(key_gain);
    return norm;
  };
  const auto backward = [this, work, heads, count,
                         of_gains = needs_gradient(query.gain) || needs_gradient(key.gain)](const Tensor& d_y) {
    std::vector<Tensor> gradients = norm_backward(work(), plain(d_y), {}, of_gains, false);
    if (!of_gains) return gradients;
    const Tensor by_head = gradients[1].view({count, heads.size});
    return std::vector{gradients[0], by_head.narrow(0, 0, heads.query).sum(0),
                       by_head.narrow(0, heads.query, heads.key_value).sum(0)};
  };
  const Tensor y = same_shape(qkv);
  launch(&gpu::Kernels::norm_forward, gpu::NormForward{work(), address(y)});
  return differentiable(y, {qkv, query.gain, key.gain}, backward);
}

Tensor CudaBackend::rope(const Tensor& qkv, const Heads& heads, const Tensor& rope_table) const {
  if (!has(Operation::kRope)) return Backend::rope(qkv, heads, rope_table);
  const auto rotate = [this, heads, angles = plain(rope_table)](const Tensor& in, float direction) {
    const auto count = static_cast<int>(heads.query + 2 * heads.key_value);
    Tensor y = same_shape(in);
    launch(&gpu::Kernels::rope, gpu::Rope{.shape = {type_of(in), in.size(0) * count, static_cast<int>(heads.size)},
                                          .heads = count,
                                          .rotated_heads = static_cast<int>(heads.query + heads.key_value),
                                          .rope_table = floats(angles),
                                          .half = static_cast<int>(angles.size(1) / 2),
                                          .direction = direction,
                                          .x = address(in),
                                          .y = address(y)});
    return y;
  };
  return differentiable(rotate(plain(qkv), 1), {qkv},
                        [rotate](const Tensor& d_y) { return std::vector{rotate(plain(d_y), -1)}; });
}

Activation CudaBackend::activate(const Activation& x, kernels::Nonlinearity function, bool gated) const {
  const bool has_kernel = function == kernels::Nonlinearity::kSilu || function == kernels::Nonlinearity::kGeluTanh;
  if (!has_kernel || !has(Operation::kActivation)) return Backend::activate(x, function, gated);
  // Returns the activation of `in`, or its input gradient if d_y is defined.
  const auto apply = [this, function, gated](const Tensor& in, const Tensor& d_y) {
    gpu::Shape shape = shape_of(in);
    shape.width /= gated ? 2 : 1;
    Tensor result = d_y.defined() ? same_shape(in) : in.new_empty({shape.rows, shape.width});
    launch(&gpu::Kernels::activation,
           gpu::Activation{shape, function, gated, address(in), address(result), address(d_y)});
    return result;
  };
  const auto backward = [apply, input = x.keep()](const Tensor& d_y) {
    return std::vector{apply(plain(input()), plain(d_y))};
  };
  return {differentiable(apply(plain(x.value), {}), {x.value}, backward),
          [apply, input = x.keep()] { return apply(plain(input()), {}); }};
}

Activation CudaBackend::dropout(const Activation& x, const Dropout& dropout) const {
  if (!has(Operation::kDropout) || dropout.probability == 0) return Backend::dropout(x, dropout);
  const auto apply = [this, dropout, keys = plain(dropout.keys)](const Tensor& given) {
    const Tensor in = plain(given);
    Tensor y = same_shape(in);
    launch(&gpu::Kernels::dropout,
           gpu::Dropout{shape_of(in), dropout.probability, dropout.site, static_cast<uint32_t>(dropout.first_column),
                        address_as<int64_t>(keys), address(in), address(y)});
    return y;
  };
  const auto backward = [apply](const Tensor& d_y) { return std::vector{apply(d_y)}; };
  return {differentiable(apply(x.value), {x.value}, backward), [apply, input = x.keep()] { return apply(input()); }};
}

}  // namespace graft::ops::cuda
