#include "kernels/cpu/elementwise.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/elementwise.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {
namespace {

// y = x * scale + shift
void multiply_add_row(const float* x, const float* scale, const float* shift, int64_t width, float* y) {
  for_lanes(width, [=](auto lanes) HWY_ATTR {
    const V scaled = scale != nullptr ? hn::Mul(lanes.load(x), lanes.load(scale)) : lanes.load(x);
    lanes.store(shift != nullptr ? hn::Add(scaled, lanes.load(shift)) : scaled, y);
  });
}

void drop_row(const Dropout& dropout, int64_t token, const float* x, int64_t width, float* y) {
  const uint32_t key = dropout_key(dropout, token);
  const float probability = dropout.probability;
  const int64_t first = dropout.first_column;
  for_lanes(width, [=](auto lanes) HWY_ATTR {
    lanes.store(hn::Mul(lanes.load(x), dropout_factors(key, first + lanes.at, probability)), y);
  });
}

void turn_row(const Heads& heads, const float* turns, int64_t half, float direction, const float* x, float* y) {
  for (int64_t head = 0; head < heads.query + heads.key_value; ++head, x += heads.size, y += heads.size) {
    for_lanes(half, [=](auto lanes) HWY_ATTR {
      const V cosine = lanes.load(turns);
      const V sine = hn::Mul(lanes.load(turns + half), splat(direction));
      const V first = lanes.load(x);
      const V second = lanes.load(x + half);
      lanes.store(hn::NegMulAdd(second, sine, hn::Mul(first, cosine)), y);
      lanes.store(hn::MulAdd(first, sine, hn::Mul(second, cosine)), y + half);
    });
    std::copy(x + 2 * half, x + heads.size, y + 2 * half);
  }
  std::copy_n(x, heads.key_width(), y);
}

}  // namespace
}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::kernels::cpu {

HWY_EXPORT(multiply_add_row);
HWY_EXPORT(drop_row);
HWY_EXPORT(turn_row);

namespace {

template <class Body>
void for_rows(const Context& context, ConstMatrix matrix, const Body& body) {
  context.for_ranges(matrix.rows, matrix.columns, [&](int64_t begin, int64_t end) {
    for (int64_t t = begin; t < end; ++t) body(t);
  });
}

}  // namespace

void add(const Context& context, ConstMatrix a, ConstMatrix b, Matrix sum) {
  for_rows(context, a, [&](int64_t t) {
    HWY_DYNAMIC_DISPATCH(multiply_add_row)(a.row(t), nullptr, b.row(t), a.columns, sum.row(t));
  });
}

void scale_columns(const Context& context, ConstMatrix x, const float* scale, const float* shift, Matrix y) {
  for_rows(context, x,
           [&](int64_t t) { HWY_DYNAMIC_DISPATCH(multiply_add_row)(x.row(t), scale, shift, x.columns, y.row(t)); });
}

void column_sums(const Context& context, ConstMatrix x, float* sums) {
  context.sum_over_ranges(x.rows, x.columns, sums, [&](int64_t begin, int64_t end, float* part) {
    for (int64_t t = begin; t < end; ++t)
      HWY_DYNAMIC_DISPATCH(multiply_add_row)(x.row(t), nullptr, part, x.columns, part);
  });
}

void scale_columns_backward(const Context& context, ConstMatrix x, const float* scale, ConstMatrix d_y, Matrix d_x,
                            float* d_scale) {
  const auto row = HWY_DYNAMIC_POINTER(multiply_add_row);
  context.sum_over_ranges(d_y.rows, d_y.columns, d_scale, [&](int64_t begin, int64_t end, float* part) {
    for (int64_t t = begin; t < end; ++t) {
      row(d_y.row(t), scale, nullptr, d_y.columns, d_x.row(t));
      if (part != nullptr) row(d_y.row(t), x.row(t), part, d_y.columns, part);
    }
  });
}

void dropout(const Context& context, const Dropout& dropout, ConstMatrix x, Matrix y) {
  for_rows(context, x, [&](int64_t t) { HWY_DYNAMIC_DISPATCH(drop_row)(dropout, t, x.row(t), x.columns, y.row(t)); });
}

void rope(const Context& context, const Heads& heads, ConstMatrix turns, float direction, ConstMatrix x, Matrix y) {
  for_rows(context, x, [&](int64_t t) {
    HWY_DYNAMIC_DISPATCH(turn_row)(heads, turns.row(t), turns.columns / 2, direction, x.row(t), y.row(t));
  });
}

}  // namespace graft::kernels::cpu
#endif
