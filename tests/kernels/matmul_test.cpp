#include "kernels/cpu/matmul.h"

#include <cmath>
#include <deque>

#include "kernels/cpu/few_rows.h"
#include "kernels/cpu/simd.h"
#include "kernels/support.h"

namespace graft::kernels::cpu {
namespace {

Exact transposed_if(bool transpose, const Exact& matrix) { return transpose ? matrix.transposed() : matrix; }

class Multiply : public Kernels {
 protected:
  // Returns a random right operand [depth, columns], scaled so that a product's results are near 1.
  Weights right_operand(int64_t depth, int64_t columns, Format format, bool transpose, bool sliced = false) {
    return random_weights(transpose ? columns : depth, transpose ? depth : columns, format, 1 / std::sqrt(depth),
                          sliced);
  }

  // Returns the term with B prepared. B's own data is set to null, so the kernel must read the prepared copy.
  Term prepared(Term term) {
    const int64_t columns = term.transpose_b ? term.b.rows : term.b.columns;
    rooms_.push_back(arena().make<float>(prepared_size(term.depth(), columns, term.arithmetic)));
    term.prepared = prepare(on_threads(2), term.b, term.transpose_b, term.arithmetic, rooms_.back().get());
    term.b.data = nullptr;
    return term;
  }

  Floats product_of(const Term& term, int threads = 1) {
    Floats c(term.transpose_a ? term.a.columns : term.a.rows, term.transpose_b ? term.b.rows : term.b.columns);
    multiply(on_threads(threads), Product{c.view(), {term}});
    return c;
  }

 private:
  std::vector<Arena::Buffer<float>> rooms_;
};

GRAFT_ON_EVERY_TARGET(Multiply);

TEST_P(Multiply, InEveryArithmeticFormatAndLayout) {
  // Each shape is the most rows, depth and columns. Each of the last three exceeds the kernel's block in one dimension.
  constexpr int64_t kShapes[][3] = {{3, 5, 5}, {30, 130, 40}, {130, 40, 20}, {14, 1500, 20}, {14, 70, 250}};
  for (const Format format : kFormats) {
    for (const bool transpose_b : {false, true}) {
      for (const auto& most : kShapes) {
        const auto size = [&](int axis) { return random_size(most[axis] / 2, most[axis]); };
        const int64_t rows = size(0), depth = size(1), columns = size(2);
        Floats a = random(rows, depth);
        const Weights b = right_operand(depth, columns, format, transpose_b, /*sliced=*/random_size(0, 1) == 1);
        const Exact expected = Exact(rows, columns).add_product(a.exact(), transposed_if(transpose_b, b.exact));
        for (const Arithmetic arithmetic : arithmetics()) {
          SCOPED_TRACE(::testing::Message()
                       << "format " << static_cast<int>(format) << ", arithmetic " << static_cast<int>(arithmetic)
                       << ", transpose_b " << transpose_b << ", depth " << depth);
          const Term term{.a = a.view(), .b = b.stored, .transpose_b = transpose_b, .arithmetic = arithmetic};
          const Floats c = product_of(term);
          EXPECT_TRUE(is_close(c, expected, tolerance_of(arithmetic)));
          if (arithmetic == Arithmetic::kFp32) continue;
          EXPECT_TRUE(is_close(product_of(prepared(term)), c.exact(), 0)) << "with B prepared";
        }
      }
    }
  }
}

TEST_P(Multiply, WithATransposed) {
  for (const auto& [rows, depth, columns] :
       {std::array<int64_t, 3>{1, 1, 1}, {19, 701, 23}, {61, 75, 33}, {203, 43, 101}}) {
    for (const bool transpose_b : {false, true}) {
      Floats a = random(depth, rows);
      const Weights b = right_operand(depth, columns, transpose_b ? Format::kBF16 : Format::kF32, transpose_b);
      const Exact expected =
          Exact(rows, columns).add_product(a.exact().transposed(), transposed_if(transpose_b, b.exact), -0.75);
      for (const Arithmetic arithmetic : arithmetics()) {
        if (is_integer(arithmetic)) continue;
        const Term term{a.view(), true, b.stored, transpose_b, -0.75F, arithmetic};
        EXPECT_TRUE(is_close(product_of(term, 2), expected, tolerance_of(arithmetic)));
      }
    }
  }
}

TEST_P(Multiply, Bf16RoundsToTheNearestAndTiesToEven) {
  if (!can_multiply_bf16()) GTEST_SKIP() << "this processor has VNNI but no bf16";
  constexpr float kStep = 1.0F / 128;
  Floats value(1, 1), one(1, 1);
  one(0, 0) = 1;
  for (const auto& [steps, rounded] : {std::pair(0.49F, 0.0F), {0.5F, 0.0F}, {0.51F, 1.0F}, {1.5F, 2.0F}}) {
    value(0, 0) = -(1 + steps * kStep);
    for (const auto& [a, b] : {std::pair(&value, &one), {&one, &value}}) {
      const Floats c = product_of({.a = a->view(), .b = Stored::of(b->view()), .arithmetic = Arithmetic::kBf16});
      EXPECT_EQ(c(0, 0), -(1 + rounded * kStep)) << steps;
    }
  }
}

// These are an adapter's two products: u = x A, and then y = x W + u B.
TEST_P(Multiply, FeedsTheFirstResultsToTheProductsAfterwards) {
  for (const Arithmetic arithmetic : arithmetics()) {
    const int64_t rows = random_size(245, 260), depth = random_size(20, 40), columns = random_size(97, 130), rank = 16;
    Floats x = random(rows, depth), u(rows, rank), y(rows, columns);
    const Weights w = right_operand(depth, columns, Format::kBF16, false);
    const Weights a = right_operand(depth, rank, Format::kF32, false);
    const Weights b = right_operand(rank, columns, Format::kF32, false);
    const Product shrink{u.view(), {{.a = x.view(), .b = a.stored, .alpha = 0.5F, .arithmetic = arithmetic}}};
    const Product expand{y.view(),
                         {prepared({.a = x.view(), .b = w.stored, .arithmetic = arithmetic}),
                          {.a = u.view(), .b = b.stored, .arithmetic = arithmetic}}};
    multiply(on_threads(2), {&shrink, 1}, {&expand, 1});
    const Exact exact_u = Exact(rows, rank).add_product(x.exact(), a.exact, 0.5);
    EXPECT_TRUE(is_close(y, Exact(rows, columns).add_product(x.exact(), w.exact).add_product(exact_u, b.exact),
                         tolerance_of(arithmetic)));
  }
}

TEST_P(Multiply, RunsSeveralSumsOfTermsAtOnce) {
  for (const Arithmetic arithmetic : arithmetics()) {
    const int64_t rows = random_size(13, 30), depth = random_size(260, 700), rank = random_size(1, 20);
    Floats x = random(rows, depth);
    Floats low_rank = random(rows, rank);
    std::deque<Weights> weights;
    std::deque<Floats> results;
    std::vector<Exact> expected;
    std::vector<Product> products;
    for (int i = 0; i < 4; ++i) {
      const bool accumulate = i % 2 == 1, adapter_first = i >= 2;
      const int64_t columns = random_size(1, 50);
      const Weights& base = weights.emplace_back(right_operand(depth, columns, kFormats[i], true));
      const Weights& adapter = weights.emplace_back(right_operand(rank, columns, Format::kF32, false));
      Floats& c = results.emplace_back(accumulate ? random(rows, columns) : Floats(rows, columns));
      expected.push_back(accumulate ? c.exact() : Exact(rows, columns));
      expected.back().add_product(x.exact(), base.exact.transposed()).add_product(low_rank.exact(), adapter.exact, 0.5);
      std::vector<Term> terms = {{.a = x.view(), .b = base.stored, .transpose_b = true, .arithmetic = arithmetic},
                                 {.a = low_rank.view(), .b = adapter.stored, .alpha = 0.5F}};
      if (adapter_first) std::swap(terms[0], terms[1]);
      products.push_back({c.view(), terms, accumulate});
    }
    multiply(on_threads(3), products);
    for (size_t i = 0; i < products.size(); ++i)
      EXPECT_TRUE(is_close(results[i], expected[i], tolerance_of(arithmetic))) << "product " << i;
  }
}

TEST_P(Multiply, ErrorIsWithinWhatRoundingPredicts) {
  Floats a = random(25, 640);
  const Weights b = right_operand(640, 40, Format::kF32, true);
  const Exact expected = Exact(25, 40).add_product(a.exact(), b.exact.transposed());
  for (const Arithmetic arithmetic : arithmetics()) {
    const Exact c = product_of({.a = a.view(), .b = b.stored, .transpose_b = true, .arithmetic = arithmetic}).exact();
    double squares = 0;
    for (size_t i = 0; i < c.values.size(); ++i) squares += std::pow(c.values[i] - expected.values[i], 2);
    EXPECT_LT(std::sqrt(squares / c.values.size()), typical_error(arithmetic)) << static_cast<int>(arithmetic);
  }
}

TEST_P(Multiply, GivesARowTheSameBitsWhateverTheThreadsAndOtherRows) {
  Floats a = random(151, 70);
  const Weights b = right_operand(70, 21, Format::kBF16, false);
  for (const Arithmetic arithmetic : arithmetics()) {
    Term term{.a = a.view(), .b = b.stored, .arithmetic = arithmetic};
    const Exact whole = product_of(term, 1).exact();
    EXPECT_EQ(product_of(term, 3).exact().values, whole.values);
    term.a = term.a.slice_rows(146, 5);
    EXPECT_EQ(product_of(term).exact().values, std::vector(whole.values.end() - 5 * whole.columns, whole.values.end()));
  }
}

TEST_P(Multiply, ReadsASliceOfAPreparedOperand) {
  Floats a = random(7, kSliceDepth + 77);
  const Weights b = right_operand(a.columns(), kSliceColumns + 9, Format::kBF16, false);
  for (const Arithmetic arithmetic : arithmetics()) {
    if (arithmetic == Arithmetic::kFp32) continue;
    const Prepared whole = prepared({.a = a.view(), .b = b.stored, .arithmetic = arithmetic}).prepared;
    Term slice{.a = a.view().slice_columns(kSliceDepth, 77),
               .b = b.stored.slice_rows(kSliceDepth, 77).slice_columns(kSliceColumns, 9),
               .arithmetic = arithmetic};
    const Exact expected = product_of(slice).exact();
    slice.prepared = whole.from_depth(kSliceDepth).from_column(kSliceColumns);
    slice.b.data = nullptr;
    EXPECT_TRUE(is_close(product_of(slice), expected, 0));
  }
}

// Processors differ in how they convert, compare and saturate at these extremes.
TEST_P(Multiply, NeverOverflowsAndPropagatesNanAndInfinity) {
  constexpr int64_t kDepth = 640;
  for (const Arithmetic arithmetic : arithmetics()) {
    const auto product_with = [&](Floats& a, Floats& b) {
      return product_of({.a = a.view(), .b = Stored::of(b.view()), .transpose_b = true, .arithmetic = arithmetic});
    };
    Floats b = random(2, kDepth);
    for (const float size : {0.0F, 1e-25F, 1.0F, -1e25F}) {
      Floats a = b;  // Parallel vectors make the largest sums.
      for (int64_t k = 0; k < kDepth; ++k) a(0, k) *= size;
      const double expected = Exact(2, 2).add_product(a.exact(), b.exact().transposed())(0, 0);
      EXPECT_NEAR(product_with(a, b)(0, 0), expected, std::abs(expected) * typical_error(arithmetic)) << size;
    }
    for (const float fault : {NAN, INFINITY, -INFINITY}) {
      Floats a = random(2, kDepth);
      a(0, random_size(0, kDepth - 1)) = fault;
      const Floats as_left = product_with(a, b), as_right = product_with(b, a);
      for (int64_t j = 0; j < 2; ++j) {
        EXPECT_FALSE(std::isfinite(as_left(0, j)) || std::isfinite(as_right(j, 0))) << fault;
        EXPECT_TRUE(std::isfinite(as_left(1, j)) && std::isfinite(as_right(j, 1))) << fault;
      }
    }
  }
}

TEST_P(Multiply, FewRowsByATransposedWeight) {
  for (const int64_t rows : {int64_t{1}, int64_t{3}, int64_t{10}, kManyRows}) {
    for (const bool ragged : {false, true}) {
      const int64_t depth = ragged ? random_size(1, 100) : kNf4Block * random_size(1, 2);
      Floats a = random(rows, depth);
      std::deque<Weights> weights;
      std::deque<Floats> results;
      std::vector<PlainProduct> products;
      for (const Format format : kFormats) {
        const int64_t columns = random_size(1, rows == 1 ? 700 : 40);
        weights.push_back(right_operand(depth, columns, format, true, ragged));
        products.push_back({results.emplace_back(rows, columns).view(), a.view(), weights.back().stored});
      }
      multiply_transposed(on_threads(3), products);
      for (size_t i = 0; i < products.size(); ++i) {
        const Exact b = weights[i].exact.transposed();
        EXPECT_TRUE(is_close(results[i], Exact(rows, b.columns).add_product(a.exact(), b))) << "format " << i;
      }
    }
  }
}

TEST_P(Multiply, FewRowsAddedToAResult) {
  std::deque<Floats> inputs, results;
  std::deque<Weights> weights;
  std::vector<Exact> expected;
  std::vector<PlainProduct> products;
  for (const int64_t rows : {int64_t{0}, int64_t{1}, int64_t{2}, int64_t{9}, kManyRows - 1, kManyRows}) {
    const int64_t depth = random_size(1, 20), columns = random_size(1, 90);
    Floats& a = inputs.emplace_back(random(rows, depth));
    const Weights& b = weights.emplace_back(right_operand(depth, columns, Format::kF32, false, rows % 2 == 1));
    Floats& c = results.emplace_back(random(rows, columns));
    expected.push_back(c.exact().add_product(a.exact(), b.exact));
    products.push_back({c.view(), a.view(), b.stored});
  }
  add_products(on_threads(3), products);
  for (size_t i = 0; i < products.size(); ++i) EXPECT_TRUE(is_close(results[i], expected[i]));
}

}  // namespace
}  // namespace graft::kernels::cpu
