#include "kernels/cpu/activation.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/activation.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE V sigmoid(V x) {
  const V small = exp_negative(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfNegativeThenElse(x, small, splat(1)), hn::Add(splat(1), small));
}

// SiLU and tanh-GELU both have the form x * sigmoid(u(x)). Each struct gives u and its derivative.
struct Silu {
  HWY_INLINE static V u(V x) { return x; }
  HWY_INLINE static V slope_of_u(V /*x*/) { return splat(1); }
};
struct GeluTanh {  // (1 + tanh z) / 2 = sigmoid(2 z), with z = sqrt(2 / pi) * (x + 0.044715 x³)
  static constexpr float kLinear = 1.5957691216F;
  static constexpr float kCubic = kLinear * 0.044715F;
  HWY_INLINE static V u(V x) { return hn::Mul(x, hn::MulAdd(hn::Mul(x, x), splat(kCubic), splat(kLinear))); }
  HWY_INLINE static V slope_of_u(V x) { return hn::MulAdd(hn::Mul(x, x), splat(3 * kCubic), splat(kLinear)); }
};

template <class Function>
void forward_with(ConstMatrix x, Matrix y) {
  const bool gated = x.columns != y.columns;
  for (int64_t t = 0; t < x.rows; ++t) {
    const StreamedRow gate(x, t), up(x, t, y.columns);
    const StreamedRow out(y, t);
    for_lanes(y.columns, [=](auto lanes) HWY_ATTR {
      const V in = lanes.load(gate);
      const V value = hn::Mul(in, sigmoid(Function::u(in)));
      lanes.store(gated ? hn::Mul(value, lanes.load(up)) : value, out);
    });
  }
}

template <class Function>
void backward_with(ConstMatrix x, ConstMatrix d_y, Matrix d_x) {
  const bool gated = x.columns != d_y.columns;
  for (int64_t t = 0; t < x.rows; ++t) {
    const StreamedRow gate(x, t), up(x, t, d_y.columns), d_out(d_y, t);
    const StreamedRow d_gate(d_x, t), d_up(d_x, t, d_y.columns);
    for_lanes(d_y.columns, [=](auto lanes) HWY_ATTR {
      const V in = lanes.load(gate);
      const V s = sigmoid(Function::u(in));
      const V value = hn::Mul(in, s);
      const V slope = hn::MulAdd(hn::NegMulAdd(value, s, value), Function::slope_of_u(in), s);
      const V d_value = lanes.load(d_out);
      const V d_in = hn::Mul(d_value, slope);
      lanes.store(gated ? hn::Mul(d_in, lanes.load(up)) : d_in, d_gate);
      if (gated) lanes.store(hn::Mul(d_value, value), d_up);
    });
  }
}

void activate_rows(Nonlinearity function, ConstMatrix x, Matrix y) {
  (function == Nonlinearity::kSilu ? forward_with<Silu> : forward_with<GeluTanh>)(x, y);
}

void activate_rows_backward(Nonlinearity function, ConstMatrix x, ConstMatrix d_y, Matrix d_x) {
  (function == Nonlinearity::kSilu ? backward_with<Silu> : backward_with<GeluTanh>)(x, d_y, d_x);
}

}  // namespace
}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::kernels::cpu {

HWY_EXPORT(activate_rows);
HWY_EXPORT(activate_rows_backward);

void activation_forward(const Context& context, Nonlinearity function, ConstMatrix x, Matrix y) {
  context.for_ranges(x.rows, x.columns, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(activate_rows)(function, x.slice_rows(begin, end - begin), y.slice_rows(begin, end - begin));
  });
}

void activation_backward(const Context& context, Nonlinearity function, ConstMatrix x, ConstMatrix d_y, Matrix d_x) {
  context.for_ranges(x.rows, x.columns, [&](int64_t begin, int64_t end) {
    const int64_t rows = end - begin;
    HWY_DYNAMIC_DISPATCH(activate_rows_backward)(function, x.slice_rows(begin, rows), d_y.slice_rows(begin, rows),
                                                 d_x.slice_rows(begin, rows));
  });
}

}  // namespace graft::kernels::cpu
#endif
