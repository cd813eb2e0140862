#include "kernels/cpu/stored.h"

#include <cmath>

#include "kernels/support.h"

namespace graft::kernels::cpu {
namespace {

using StoredWeights = Kernels;
GRAFT_ON_EVERY_TARGET(StoredWeights);

TEST_P(StoredWeights, RowSquares) {
  for (const Format format : kFormats) {
    for (const int64_t columns : {1, 37, 128, 1100}) {
      const int64_t rows = random_size(1, 9);
      const Weights weights = random_weights(rows, columns, format, 1, /*sliced=*/columns == 37);
      Exact expected(1, rows);
      for (int64_t i = 0; i < rows; ++i) {
        for (int64_t j = 0; j < columns; ++j) expected(0, i) += weights.exact(i, j) * weights.exact(i, j);
      }
      Floats squares(1, rows);
      row_squares(on_threads(2), weights.stored, squares.data());
      EXPECT_TRUE(is_close(squares, expected)) << "format " << static_cast<int>(format);
    }
  }
}

TEST_P(StoredWeights, Nf4StoresEachBlocksLargestMagnitudeAndTheNearestCodes) {
  // At a deviation of 1e-5, f16's values are subnormal. The last shape is split into two tasks.
  const std::tuple<int64_t, int64_t, Format, double> cases[] = {{1, 1, Format::kF32, 1},
                                                                {3, 64, Format::kF32, 0},
                                                                {7, 45, Format::kF16, 1e-5},
                                                                {5, 128, Format::kF16, 1},
                                                                {67, 501, Format::kBF16, 0.02}};
  for (const auto& [rows, columns, format, deviation] : cases) {
    const Weights weights = random_weights(rows, columns, format, deviation);
    const std::vector<double>& values = weights.exact.values;
    const int64_t count = rows * columns;
    Exact peaks(1, ceil_div(count, kNf4Block));
    for (int64_t i = 0; i < count; ++i)
      peaks(0, i / kNf4Block) = std::max(peaks(0, i / kNf4Block), std::abs(values[i]));

    constexpr uint8_t kPastTheEnd = 0xA5;
    std::vector<uint8_t> codes(ceil_div(count, 2) + 1, kPastTheEnd);
    Floats scales(1, peaks.columns);
    quantize_nf4(on_threads(2), weights.stored, codes.data(), scales.data());
    EXPECT_TRUE(is_close(scales, peaks, 0));
    EXPECT_EQ(codes.back(), kPastTheEnd);
    for (int64_t i = 0; i < count; ++i) {
      const double unit = values[i] == 0 ? 0 : values[i] / peaks(0, i / kNf4Block);
      double nearest = 2;
      for (const float code : kNf4Codes) nearest = std::min(nearest, std::abs(code - unit));
      const float chosen = kNf4Codes[i % 2 == 0 ? codes[i / 2] >> 4 : codes[i / 2] & 15];
      ASSERT_LE(std::abs(chosen - unit), nearest + 1e-6) << "element " << i << " of " << count;
    }
  }
}

TEST_P(StoredWeights, Nf4PropagatesNanAndInfinityToTheScale) {
  for (const float fault : {NAN, INFINITY, -INFINITY}) {
    Floats values = random(1, 2 * kNf4Block), scales(1, 2);
    values(0, random_size(0, kNf4Block - 1)) = fault;
    scales(0, 0) = 0;
    std::vector<uint8_t> codes(kNf4Block);
    quantize_nf4(on_threads(1), Stored::of(values.view()), codes.data(), scales.data());
    EXPECT_FALSE(std::isfinite(scales(0, 0))) << fault;
    EXPECT_TRUE(std::isfinite(scales(0, 1))) << fault;
  }
}

}  // namespace
}  // namespace graft::kernels::cpu
