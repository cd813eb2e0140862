// Helpers for the CPU kernels' tests. They use no LibTorch, so that they also run where only the kernels are built.
#pragma once

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <array>
#include <cstdint>
#include <vector>

#include "kernels/cpu/arithmetic.h"
#include "kernels/cpu/stored.h"

namespace graft::kernels::cpu {

// A matrix of doubles, for the values that a kernel should give.
struct Exact {
  int64_t rows = 0;
  int64_t columns = 0;
  std::vector<double> values;

  Exact(int64_t row_count, int64_t column_count) : rows(row_count), columns(column_count), values(rows * columns) {}
  double& operator()(int64_t i, int64_t j) { return values[i * columns + j]; }
  double operator()(int64_t i, int64_t j) const { return values[i * columns + j]; }

  Exact transposed() const;
  // *this += alpha * a * b
  Exact& add_product(const Exact& a, const Exact& b, double alpha = 1);
};

// A kernel's input or output. It starts as NaN, and every row is followed by a gap of NaN. So a kernel spoils its
// result if it uses a value outside an input or leaves a value unwritten, and `is_close` sees a write into a gap.
class Floats {
 public:
  Floats(int64_t rows, int64_t columns);

  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  float* data() { return values_.data(); }
  float& operator()(int64_t i, int64_t j) { return values_[i * stride() + j]; }
  double operator()(int64_t i, int64_t j) const { return values_[i * stride() + j]; }
  Matrix view() { return {data(), rows_, columns_, stride()}; }
  Exact exact() const;
  bool gaps_are_untouched() const;

 private:
  static constexpr int64_t kGap = 3;  // Odd, so that most rows aren't aligned.
  int64_t stride() const { return columns_ + kGap; }

  int64_t rows_, columns_;
  std::vector<float> values_;
};

// A matrix in one of the formats of weights, and the values that the format's definition gives it.
struct Weights {
  Exact exact;
  Stored stored;
  std::vector<uint8_t> bytes;
  std::vector<float> scales;
};

inline constexpr std::array kFormats = {Format::kF32, Format::kBF16, Format::kF16, Format::kNF4};
// Returns the kinds of arithmetic that the current SIMD target can run on this processor.
std::vector<Arithmetic> arithmetics();

// The tolerance of work in single precision.
inline constexpr double kRounding = 1e-5;
// Returns the largest allowed root-mean-square error of a product whose results have a root mean square of 1.
double typical_error(Arithmetic arithmetic);
// The tolerance for any single element of such a product.
inline double tolerance_of(Arithmetic arithmetic) { return 5 * typical_error(arithmetic); }

// Whether every |actual - expected| is at most tolerance * (1 + |expected|). Tests scale their results to about 1.
::testing::AssertionResult is_close(const Floats& actual, const Exact& expected, double tolerance = kRounding);

// Returns the factor by which dropout multiplies an element, under the rule in base/random.h.
double dropout_factor(const Dropout& dropout, int64_t token, int64_t head, int64_t column);

// A test on one SIMD target. Its random inputs are the same on every target and processor.
class Kernels : public ::testing::TestWithParam<int64_t> {
 protected:
  Kernels();
  ~Kernels() override;

  Context on_threads(int threads);
  Arena& arena() { return arena_; }

  int64_t random_size(int64_t least, int64_t most);
  float random_value(double deviation = 1);  // Uniformly distributed, with a mean of zero.
  Floats random(int64_t rows, int64_t columns, double deviation = 1);
  std::vector<int64_t> random_dropout_keys(int64_t tokens);
  // A `sliced` matrix is part of a larger one, so that its rows start anywhere in an NF4 byte or block.
  Weights random_weights(int64_t rows, int64_t columns, Format format, double deviation = 1, bool sliced = false);

 private:
  uint64_t next_key();

  Arena arena_;
  uint64_t draws_ = 0;
};

// Runs a suite on each target that is compiled in and that this processor has.
#define GRAFT_ON_EVERY_TARGET(Suite)                                                                 \
  INSTANTIATE_TEST_SUITE_P(Targets, Suite, ::testing::ValuesIn(hwy::SupportedAndGeneratedTargets()), \
                           [](const auto& target) { return hwy::TargetName(target.param); })

}  // namespace graft::kernels::cpu
