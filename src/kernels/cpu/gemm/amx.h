// Products in bf16 on Intel's matrix unit, AMX.
//
// The unit has eight tile registers, each of up to 16 rows of 16 words. One instruction adds the product of a tile of A
// and a tile of B to a tile of C. Its operands have the layout of the vector kernels' (operands-inl.h). The code is a
// template over the unit, so that the tests can run it on a model of the instructions where there is no AMX.
#pragma once

#include <array>

#include "kernels/cpu/context.h"

namespace graft::kernels::cpu {

// C = alpha * A * B, or C += alpha * A * B. C's columns are a multiple of 16.
struct AmxProduct {
  ConstMatrix a;       // Each word holds two bf16 values.
  const float* b;      // Panels of 32 columns, with a row of words for each word of A's rows.
  int64_t panel_step;  // The distance between panels, in words.
  int64_t b_stride;    // The distance between rows of a panel, in words.
  Matrix c;
  bool accumulate = false;
  float alpha = 1;
};

// Whether the processor has the unit, Linux lets this process use it, and a trial product on it is exact.
bool has_amx();
// Call this only if has_amx().
void multiply_on_amx(const AmxProduct& product);

// The tile configuration, in the layout that the instruction LDTILECFG reads.
struct alignas(64) TileShapes {
  uint8_t palette = 1;
  std::array<uint8_t, 15> reserved{};
  std::array<uint16_t, 16> row_bytes{};
  std::array<uint8_t, 16> rows{};

  // An unused tile has no rows, and the hardware requires its width to be zero too.
  void set(int tile, int64_t row_count, int64_t words) {
    rows[tile] = static_cast<uint8_t>(row_count);
    row_bytes[tile] = static_cast<uint16_t>(row_count == 0 ? 0 : words * 4);
  }
};

// Multiplies in blocks of 32 by 32. Tile registers 0 to 3 hold the four quarters of C, 4 and 5 the upper and lower
// halves of A, and 6 and 7 the left and right halves of B.
template <class Unit>
class AmxMultiplier {
 public:
  explicit AmxMultiplier(Unit& unit) : unit_(unit) {}

  // Changing the tiles' shapes needs a new configuration, so leftover rows and leftover depth get passes of their own.
  void multiply(const AmxProduct& product) {
    const int64_t whole_rows = product.c.rows / kBlock * kBlock;
    const int64_t whole_depth = product.a.columns / kSide * kSide;
    for (const auto& [first_row, end_row] : {std::pair(int64_t{0}, whole_rows), {whole_rows, product.c.rows}}) {
      for (const auto& [first, end] : {std::pair(int64_t{0}, whole_depth), {whole_depth, product.a.columns}}) {
        if (first_row == end_row || first == end) continue;
        AmxProduct part = product;
        part.a = product.a.slice_rows(first_row, end_row - first_row).slice_columns(first, end - first);
        part.b += first * product.b_stride;
        part.c = product.c.slice_rows(first_row, end_row - first_row);
        part.accumulate |= first > 0;
        multiply_equal_blocks(part);
      }
    }
    unit_.release();
  }

 private:
  static constexpr int64_t kSide = 16;
  static constexpr int64_t kBlock = 2 * kSide;

  void multiply_equal_blocks(const AmxProduct& product) {
    const int64_t rows = std::min(kBlock, product.c.rows);
    const int64_t upper = std::min(kSide, rows);
    const int64_t step = std::min(kSide, product.a.columns);
    TileShapes shapes;
    for (const int side : {0, 1}) {
      shapes.set(side, upper, kSide);
      shapes.set(2 + side, rows - upper, kSide);
      shapes.set(4 + side, side == 0 ? upper : rows - upper, step);
      shapes.set(6 + side, step, kSide);
    }
    unit_.configure(shapes);
    for (int64_t row = 0; row < product.c.rows; row += rows) {
      for (int64_t column = 0; column < product.c.columns; column += kBlock) {
        const Matrix c =
            product.c.slice_rows(row, rows).slice_columns(column, std::min(kBlock, product.c.columns - column));
        multiply_block(product, product.a.slice_rows(row, rows), product.b + column / kBlock * product.panel_step, c);
      }
    }
  }

  void multiply_block(const AmxProduct& product, ConstMatrix a, const float* panel, Matrix c) {
    const bool has_lower = c.rows > kSide;
    const bool has_right = c.columns > kSide;
    unit_.template zero<0>();
    unit_.template zero<1>();
    if (has_lower) {
      unit_.template zero<2>();
      unit_.template zero<3>();
    }
    for (int64_t k = 0; k < a.columns; k += kSide, panel += kSide * product.b_stride) {
      unit_.template load<4>(a.data + k, a.stride);
      unit_.template load<6>(panel, product.b_stride);
      unit_.template add_product<0, 4, 6>();
      if (has_right) {
        unit_.template load<7>(panel + kSide, product.b_stride);
        unit_.template add_product<1, 4, 7>();
      }
      if (!has_lower) continue;
      unit_.template load<5>(a.row(kSide) + k, a.stride);
      unit_.template add_product<2, 5, 6>();
      if (has_right) unit_.template add_product<3, 5, 7>();
    }
    alignas(64) float sums[kBlock][kBlock];
    unit_.template store<0>(&sums[0][0], kBlock);
    unit_.template store<1>(&sums[0][kSide], kBlock);
    if (has_lower) {
      unit_.template store<2>(&sums[kSide][0], kBlock);
      unit_.template store<3>(&sums[kSide][kSide], kBlock);
    }
    const float alpha = product.alpha;
    const bool accumulate = product.accumulate;
    for (int64_t i = 0; i < c.rows; ++i) {
      for (int64_t first = 0; first < c.columns; first += kSide) {
        float* __restrict out = c.row(i) + first;
        for (int64_t j = 0; j < kSide; ++j) out[j] = alpha * sums[i][first + j] + (accumulate ? out[j] : 0);
      }
    }
  }

  Unit& unit_;
};

}  // namespace graft::kernels::cpu
