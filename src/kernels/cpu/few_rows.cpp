#include "kernels/cpu/few_rows.h"

#include "kernels/cpu/matmul.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/few_rows.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors/streaming-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graft::kernels::cpu::HWY_NAMESPACE {
namespace {

// A tile of 4 by 3 dot products fills AVX2's 16 registers: 12 accumulators, 3 vectors of B and one of A.
constexpr int kDotRows = 4;
constexpr int kDotColumns = 3;
// This many rows of B (columns of C) stay in L2 while each group of A's rows is multiplied by them.
constexpr int64_t kBlockColumns = 24;
// How far ahead to prefetch when there is one group of rows, so that B is read only once.
constexpr int64_t kNearBytes = 4096;
// The fewest values of B that are worth a task.
constexpr int64_t kLeastTaskValues = 1 << 15;
constexpr int64_t kTasksPerThread = 4;

template <int Rows, class Reader>
HWY_NOINLINE void dot_block(const PlainProduct& product, Reader reader, int64_t row, int64_t begin, int64_t end,
                            Lookahead& lookahead) {
  const Stored& b = product.b;
  for (int64_t column = begin; column < end; column += kDotColumns) {
    int64_t starts[kDotColumns];
    for (int j = 0; j < kDotColumns; ++j) starts[j] = b.offset + std::min(column + j, end - 1) * b.stride;
    float sums[Rows][kDotColumns];
    dot_tile(product.a.slice_rows(row, Rows), reader, starts, lookahead, sums);
    for (int i = 0; i < Rows; ++i) {
      for (int j = 0; j < kDotColumns; ++j) product.c.row(row + i)[std::min(column + j, end - 1)] = sums[i][j];
    }
  }
}

template <class Reader>
void dot_columns(const PlainProduct& product, Reader reader, int64_t begin, int64_t end) {
  const auto bytes_of = [&](int64_t values) {
    return static_cast<const char*>(reader.address(values)) - static_cast<const char*>(reader.address(0));
  };
  const Stored& b = product.b;
  const int64_t groups = ceil_div(product.a.rows, kDotRows);
  for (int64_t first = begin; first < end; first += kBlockColumns) {
    // Prefetches of the next block of B are spread evenly over all the groups.
    Lookahead lookahead(reader.address(b.offset + first * b.stride),
                        groups == 1 ? kNearBytes : bytes_of(kBlockColumns * b.stride),
                        ceil_div(bytes_of(kDotColumns * kLanes), groups));
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t row = product.a.rows * group / groups;
      with_rows<kDotRows>(product.a.rows * (group + 1) / groups - row, [&](auto rows) HWY_ATTR {
        dot_block<rows>(product, reader, row, first, std::min(end, first + kBlockColumns), lookahead);
      });
    }
  }
}

// Encoded rows are expanded a tile's columns at a time, and then read from the cache.
void dot_columns(const PlainProduct& product, StretchReader reader, int64_t begin, int64_t end) {
  const auto& [c, a, b] = product;
  std::vector<float> rows(kDotColumns * b.columns);
  for (int64_t first = begin; first < end; first += kDotColumns) {
    const int64_t count = std::min<int64_t>(kDotColumns, end - first);
    for (int64_t j = 0; j < count; ++j)
      widen_into(reader, b.offset + (first + j) * b.stride, b.columns, &rows[j * b.columns]);
    const PlainProduct part{c.slice_columns(first, count), a, Stored::of({rows.data(), count, b.columns, b.columns})};
    dot_columns(part, DenseReader<float>{rows.data()}, 0, count);
  }
}

void multiply_few_transposed(const Context& context, std::span<const PlainProduct> products) {
  struct Task {
    const PlainProduct* product;
    int64_t begin, end;
  };
  int64_t values = 0;
  for (const PlainProduct& product : products) values += product.b.rows * product.b.columns;
  const int64_t task_values = std::max(kLeastTaskValues, values / (kTasksPerThread * context.threads));
  std::vector<Task> tasks;
  std::vector<Product> others;
  for (const PlainProduct& product : products) {
    const auto& [c, a, b] = product;
    const bool aligned = b.format != Format::kNF4 || (b.offset % kLanes == 0 && b.stride % kLanes == 0);
    if (a.rows >= kManyRows || !aligned) {
      others.push_back({c, {{.a = a, .b = b, .transpose_b = true}}});
    } else if (a.rows > 0) {
      const int64_t step = round_up(ceil_div(task_values, b.columns), kDotColumns);
      for (int64_t j = 0; j < c.columns; j += step) tasks.push_back({&product, j, std::min(c.columns, j + step)});
    }
  }
  if (!others.empty()) multiply(context, others);
  context.run(std::ssize(tasks), [&](int64_t index) HWY_ATTR {
    const Task& task = tasks[index];
    with_reader(task.product->b,
                [&](auto reader) HWY_ATTR { dot_columns(*task.product, reader, task.begin, task.end); });
  });
}

void add_few_products(const Context& context, std::span<const PlainProduct> products) {
  std::vector<const PlainProduct*> few;
  std::vector<Product> others;
  for (const PlainProduct& product : products) {
    if (product.a.rows >= kManyRows) {
      others.push_back({product.c, {{.a = product.a, .b = product.b}}, /*accumulate=*/true});
    } else if (product.a.rows > 0) {
      few.push_back(&product);
    }
  }
  if (!others.empty()) multiply(context, others);
  context.run(std::ssize(few), [&](int64_t index) HWY_ATTR {
    const auto& [c, a, b] = *few[index];
    const ConstMatrix rows{static_cast<const float*>(b.data) + b.offset, b.rows, b.columns, b.stride};
    constexpr int64_t kFloat = sizeof(float);
    Lookahead lookahead(rows.data, kMixedRows * b.stride * kFloat, kMixedRows * kLanes * kFloat / 2);
    for (int64_t row = 0; row < a.rows; ++row) {
      add_rows(a.row(row), rows, lookahead, c.row(row));
      lookahead.step = 0;  // B is in the cache by now.
    }
  });
}

}  // namespace
}  // namespace graft::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace graft::kernels::cpu {

HWY_EXPORT(multiply_few_transposed);
HWY_EXPORT(add_few_products);

void multiply_transposed(const Context& context, std::span<const PlainProduct> products) {
  HWY_DYNAMIC_DISPATCH(multiply_few_transposed)(context, products);
}

void add_products(const Context& context, std::span<const PlainProduct> products) {
  HWY_DYNAMIC_DISPATCH(add_few_products)(context, products);
}

}  // namespace graft::kernels::cpu
#endif
