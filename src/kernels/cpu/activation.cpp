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

struct ValueAndSlope {
  V value, slope;
};

// Returns x * sigmoid(u), for a function u of x that has the derivative `slope_of_u`.
HWY_INLINE ValueAndSlope times_sigmoid(V x, V u, V slope_of_u) {
  const V s = sigmoid(u);
  const V value = hn::Mul(x, s);
  return {value, hn::MulAdd(hn::NegMulAdd(value, s, value), slope_of_u, s)};
}

struct Silu {
  HWY_INLINE static ValueAndSlope at(V x) { return times_sigmoid(x, x, splat(1)); }
};
struct GeluTanh {  // (1 + tanh z) / 2 = sigmoid(2 z), with z = sqrt(2 / pi) * (x + 0.044715 x³)
  static constexpr float kLinear = 1.5957691216F;
  static constexpr float kCubic = kLinear * 0.044715F;
  HWY_INLINE static ValueAndSlope at(V x) {
    const V square = hn::Mul(x, x);
    return times_sigmoid(x, hn::Mul(x, hn::MulAdd(square, splat(kCubic), splat(kLinear))),
                         hn::MulAdd(square, splat(3 * kCubic), splat(kLinear)));
  }
};
struct ReluSquared {
  HWY_INLINE static ValueAndSlope at(V x) {
    const V positive = hn::IfThenZeroElse(hn::Lt(x, hn::Zero(kF)), x);
    return {hn::Mul(positive, positive), hn::Add(positive, positive)};
  }
};

template <class Function>
void forward_with(ConstMatrix x, Matrix y) {
  const bool gated = x.columns != y.columns;
  for (int64_t t = 0; t < x.rows; ++t) {
    const StreamedRow gate(x, t), up(x, t, y.columns);
    const StreamedRow out(y, t);
    for_lanes(y.columns, [=](auto lanes) HWY_ATTR {
      const V value = Function::at(lanes.load(gate)).value;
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
      const ValueAndSlope f = Function::at(lanes.load(gate));
      const V d_value = lanes.load(d_out);
      const V d_in = hn::Mul(d_value, f.slope);
      lanes.store(gated ? hn::Mul(d_in, lanes.load(up)) : d_in, d_gate);
      if (gated) lanes.store(hn::Mul(d_value, f.value), d_up);
    });
  }
}

// Writes the activation to `result`, or if `d_y` has data, the input's gradient.
void clamped_swiglu(ConstMatrix x, ConstMatrix d_y, Matrix result) {
  const V limit = splat(kSwigluLimit), sharpness = splat(kSwigluSharpness);
  for (int64_t t = 0; t < x.rows; ++t) {
    for (int64_t at = 0; at < x.columns; at += 2 * kLanes) {
      const int64_t count = std::min(2 * kLanes, x.columns - at);
      const Partial low{at, std::min(kLanes, count)}, high{at + low.count, count - low.count};
      const Partial outputs{at / 2, count / 2};
      const V first = low.load(x.row(t)), second = high.load(x.row(t));
      const V gate = hn::ConcatEven(kF, second, first), up = hn::ConcatOdd(kF, second, first);
      const auto gate_is_cut = hn::Gt(gate, limit), up_is_cut = hn::Gt(hn::Abs(up), limit);
      const V g = hn::IfThenElse(gate_is_cut, limit, gate);
      const V factor = hn::Add(hn::IfThenElse(up_is_cut, hn::CopySign(limit, up), up), splat(1));
      const ValueAndSlope f = times_sigmoid(g, hn::Mul(g, sharpness), sharpness);
      if (d_y.data == nullptr) {
        outputs.store(hn::Mul(f.value, factor), result.row(t));
        continue;
      }
      const V d_value = outputs.load(d_y.row(t));
      const V d_gate = hn::IfThenZeroElse(gate_is_cut, hn::Mul(hn::Mul(d_value, factor), f.slope));
      const V d_up = hn::IfThenZeroElse(up_is_cut, hn::Mul(d_value, f.value));
      low.store(hn::InterleaveWholeLower(kF, d_gate, d_up), result.row(t));
      high.store(hn::InterleaveWholeUpper(kF, d_gate, d_up), result.row(t));
    }
  }
}

void activate_rows(Nonlinearity function, ConstMatrix x, Matrix y) {
  switch (function) {
    case Nonlinearity::kSilu:
      return forward_with<Silu>(x, y);
    case Nonlinearity::kGeluTanh:
      return forward_with<GeluTanh>(x, y);
    case Nonlinearity::kReluSquared:
      return forward_with<ReluSquared>(x, y);
    case Nonlinearity::kClampedSwiglu:
      return clamped_swiglu(x, {}, y);
  }
}

void activate_rows_backward(Nonlinearity function, ConstMatrix x, ConstMatrix d_y, Matrix d_x) {
  switch (function) {
    case Nonlinearity::kSilu:
      return backward_with<Silu>(x, d_y, d_x);
    case Nonlinearity::kGeluTanh:
      return backward_with<GeluTanh>(x, d_y, d_x);
    case Nonlinearity::kReluSquared:
      return backward_with<ReluSquared>(x, d_y, d_x);
    case Nonlinearity::kClampedSwiglu:
      return clamped_swiglu(x, d_y, d_x);
  }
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
