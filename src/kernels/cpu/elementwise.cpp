#include "kernels/cpu/elementwise.h"

#include <span>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/elementwise.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {
namespace {

void add_matrices(ConstMatrix a, ConstMatrix b, Matrix sum) {
  for (int64_t t = 0; t < a.rows; ++t) {
    const StreamedRow left(a, t), right(b, t);
    const StreamedRow out(sum, t);
    for_lanes(a.columns, [=](auto lanes) HWY_ATTR { lanes.store(hn::Add(lanes.load(left), lanes.load(right)), out); });
  }
}

void scale_rows(ConstMatrix x, const float* scale, const float* shift, Matrix y) {
  for (int64_t t = 0; t < x.rows; ++t) {
    const StreamedRow in(x, t);
    const StreamedRow out(y, t);
    for_lanes(x.columns, [=](auto lanes) HWY_ATTR {
      const V scaled = scale != nullptr ? hn::Mul(lanes.load(in), lanes.load(scale)) : lanes.load(in);
      lanes.store(shift != nullptr ? hn::Add(scaled, lanes.load(shift)) : scaled, out);
    });
  }
}

void scale_rows_backward(ConstMatrix x, const float* scale, ConstMatrix d_y, Matrix d_x, float* d_scale) {
  if (d_scale == nullptr) return scale_rows(d_y, scale, nullptr, d_x);
  for (int64_t t = 0; t < d_y.rows; ++t) {
    const StreamedRow in(x, t), d_out(d_y, t);
    const StreamedRow d_in(d_x, t);
    for_lanes(d_y.columns, [=](auto lanes) HWY_ATTR {
      const V gradient = lanes.load(d_out);
      lanes.store(hn::Mul(gradient, lanes.load(scale)), d_in);
      lanes.store(hn::MulAdd(gradient, lanes.load(in), lanes.load(d_scale)), d_scale);
    });
  }
}

void sum_rows(ConstMatrix x, float* sums) {
  for (int64_t t = 0; t < x.rows; ++t) {
    const StreamedRow in(x, t);
    for_lanes(x.columns, [=](auto lanes) HWY_ATTR { lanes.store(hn::Add(lanes.load(in), lanes.load(sums)), sums); });
  }
}

void add_columns_as_rows(ConstMatrix x, Matrix sum) {
  HWY_ALIGN float square[kLanes * kLanes];
  int64_t i = 0;
  for (; i + kLanes <= x.rows; i += kLanes) {
    for (int64_t j = 0; j < x.columns; j += kLanes) {
      const int64_t count = std::min(kLanes, x.columns - j);
      transpose_lanes(x.row(i) + j, x.stride, count, square, kLanes);
      for (int64_t row = 0; row < count; ++row) add_into(square + row * kLanes, 1, kLanes, sum.row(j + row) + i);
    }
  }
  for (int64_t j = 0; j < x.columns; ++j) {
    for (int64_t rest = i; rest < x.rows; ++rest) sum.row(j)[rest] += x.row(rest)[j];
  }
}

void drop_row(const Dropout& dropout, int64_t token, const float* x, int64_t width, float* y) {
  const uint32_t key = dropout_key(dropout, token);
  const float probability = dropout.probability;
  const int64_t first = dropout.first_column;
  for_lanes(width, [=](auto lanes) HWY_ATTR {
    const V factors = dropout_factors(hn::Set(kU32, key), hn::Iota(kU32, first + lanes.at), probability);
    lanes.store(hn::Mul(lanes.load(x), factors), y);
  });
}

void rotate_rows(const Heads& heads, ConstMatrix tables, float direction, ConstMatrix x, Matrix y) {
  const int64_t half = tables.columns / 2;
  const int64_t rotated = heads.query_width() + heads.key_width();
  for (int64_t t = 0; t < x.rows; ++t) {
    const float* table = tables.row(t);
    const auto copy = [&](int64_t column, int64_t count) HWY_ATTR {
      const StreamedRow in(x, t, column);
      const StreamedRow out(y, t, column);
      for_lanes(count, [=](auto lanes) HWY_ATTR { lanes.store(lanes.load(in), out); });
    };
    for (int64_t column = 0; column < rotated; column += heads.size) {
      const StreamedRow in_first(x, t, column), in_second(x, t, column + half);
      const StreamedRow out_first(y, t, column), out_second(y, t, column + half);
      for_lanes(half, [=](auto lanes) HWY_ATTR {
        const V cosine = lanes.load(table);
        const V sine = hn::Mul(lanes.load(table + half), splat(direction));
        const V first = lanes.load(in_first);
        const V second = lanes.load(in_second);
        lanes.store(hn::NegMulAdd(second, sine, hn::Mul(first, cosine)), out_first);
        lanes.store(hn::MulAdd(first, sine, hn::Mul(second, cosine)), out_second);
      });
      copy(column + 2 * half, heads.size - 2 * half);
    }
    copy(rotated, heads.key_width());
  }
}

}  // namespace
}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::kernels::cpu {

HWY_EXPORT(add_matrices);
HWY_EXPORT(scale_rows);
HWY_EXPORT(scale_rows_backward);
HWY_EXPORT(sum_rows);
HWY_EXPORT(add_columns_as_rows);
HWY_EXPORT(drop_row);
HWY_EXPORT(rotate_rows);

void add(const Context& context, ConstMatrix a, ConstMatrix b, Matrix sum) {
  context.for_ranges(a.rows, a.columns, [&](int64_t begin, int64_t end) {
    const int64_t rows = end - begin;
    HWY_DYNAMIC_DISPATCH(add_matrices)(a.slice_rows(begin, rows), b.slice_rows(begin, rows),
                                       sum.slice_rows(begin, rows));
  });
}

void add_transposed(const Context& context, ConstMatrix x, Matrix sum) {
  constexpr int64_t kCostOfValue = 4;     // Transposing a value costs about four additions.
  constexpr int64_t kColumnsAtOnce = 16;  // These fill a cache line.
  context.for_ranges(
      ceil_div(x.columns, kColumnsAtOnce), kCostOfValue * kColumnsAtOnce * x.rows, [&](int64_t begin, int64_t end) {
        const int64_t first = begin * kColumnsAtOnce;
        const int64_t count = std::min(x.columns, end * kColumnsAtOnce) - first;
        HWY_DYNAMIC_DISPATCH(add_columns_as_rows)(x.slice_columns(first, count), sum.slice_rows(first, count));
      });
}

void sum_chosen_rows(const Context& context, ConstMatrix x, const int64_t* rows, int64_t count, Matrix sums) {
  context.for_ranges(sums.rows, count * x.columns, [&](int64_t begin, int64_t end) {
    for (int64_t t = begin; t < end; ++t) {
      std::fill_n(sums.row(t), sums.columns, 0.0F);
      for (const int64_t row : std::span(rows + t * count, count))
        HWY_DYNAMIC_DISPATCH(sum_rows)(x.slice_rows(row, 1), sums.row(t));
    }
  });
}

void scale_columns(const Context& context, ConstMatrix x, const float* scale, const float* shift, Matrix y) {
  context.for_ranges(x.rows, x.columns, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(scale_rows)(x.slice_rows(begin, end - begin), scale, shift, y.slice_rows(begin, end - begin));
  });
}

void column_sums(const Context& context, ConstMatrix x, float* sums) {
  context.sum_over_ranges(x.rows, x.columns, sums, [&](int64_t begin, int64_t end, float* part) {
    HWY_DYNAMIC_DISPATCH(sum_rows)(x.slice_rows(begin, end - begin), part);
  });
}

void scale_columns_backward(const Context& context, ConstMatrix x, const float* scale, ConstMatrix d_y, Matrix d_x,
                            float* d_scale) {
  context.sum_over_ranges(d_y.rows, d_y.columns, d_scale, [&](int64_t begin, int64_t end, float* part) {
    const int64_t rows = end - begin;
    HWY_DYNAMIC_DISPATCH(scale_rows_backward)(x.slice_rows(begin, rows), scale, d_y.slice_rows(begin, rows),
                                              d_x.slice_rows(begin, rows), part);
  });
}

void dropout(const Context& context, const Dropout& dropout, ConstMatrix x, Matrix y) {
  context.for_ranges(x.rows, x.columns, [&](int64_t begin, int64_t end) {
    for (int64_t t = begin; t < end; ++t) HWY_DYNAMIC_DISPATCH(drop_row)(dropout, t, x.row(t), x.columns, y.row(t));
  });
}

void rope(const Context& context, const Heads& heads, ConstMatrix tables, float direction, ConstMatrix x, Matrix y) {
  context.for_ranges(x.rows, x.columns, [&](int64_t begin, int64_t end) {
    const int64_t rows = end - begin;
    HWY_DYNAMIC_DISPATCH(rotate_rows)(heads, tables.slice_rows(begin, rows), direction, x.slice_rows(begin, rows),
                                      y.slice_rows(begin, rows));
  });
}

}  // namespace graft::kernels::cpu
#endif
