// The AMX kernel on a model of the instructions, written from Intel's manual. Where the processor has AMX, the other
// tests of bf16 run on the real unit.
#include "kernels/cpu/gemm/amx.h"

#include <bit>
#include <cmath>
#include <stdexcept>

#include "kernels/support.h"

namespace graft::kernels::cpu {
namespace {

float half_of_word(float word, int64_t half) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(word) >> (16 * half) << 16);
}

// A software model of the AMX instructions. It throws wherever the processor would fault.
class ModelOfAmx {
 public:
  void configure(const TileShapes& shapes) {
    static_assert(sizeof(shapes) == 64 && offsetof(TileShapes, row_bytes) == 16 && offsetof(TileShapes, rows) == 48);
    require(shapes.palette == 1 && shapes.reserved == decltype(shapes.reserved){});
    for (size_t i = 0; i < 16; ++i) {
      require(shapes.rows[i] <= (i < 8 ? 16 : 0) && shapes.row_bytes[i] <= 64 && shapes.row_bytes[i] % 4 == 0);
      require((shapes.rows[i] == 0) == (shapes.row_bytes[i] == 0));
      if (i < 8) tiles_[i] = {shapes.rows[i], shapes.row_bytes[i] / 4, {}};
    }
  }
  void release() { tiles_ = {}; }

  template <int T>
  void zero() {
    tile(T).words = {};
  }
  template <int T>
  void load(const float* words, int64_t stride) {
    for (int64_t i = 0; i < tile(T).rows; ++i) std::copy_n(words + i * stride, tile(T).width, tile(T).words[i].data());
  }
  template <int T>
  void store(float* words, int64_t stride) {
    for (int64_t i = 0; i < tile(T).rows; ++i) std::copy_n(tile(T).words[i].data(), tile(T).width, words + i * stride);
  }
  template <int C, int A, int B>
  void add_product() {
    Tile &c = tile(C), &a = tile(A), &b = tile(B);
    require(C != A && C != B && A != B && c.rows == a.rows && c.width == b.width && a.width == b.rows);
    for (int64_t i = 0; i < c.rows; ++i) {
      for (int64_t j = 0; j < c.width; ++j) {
        for (int64_t k = 0; k < 2 * a.width; ++k)
          c.words[i][j] += half_of_word(a.words[i][k / 2], k % 2) * half_of_word(b.words[k / 2][j], k % 2);
      }
    }
  }

 private:
  struct Tile {
    int64_t rows = 0;
    int64_t width = 0;
    std::array<std::array<float, 16>, 16> words{};
  };

  static void require(bool condition) {
    if (!condition) throw std::logic_error("the processor would fault");
  }
  Tile& tile(int index) {
    require(tiles_[index].rows > 0);
    return tiles_[index];
  }

  std::array<Tile, 8> tiles_;
};

class Amx : public Kernels {
 protected:
  // Each word holds two random bf16 values.
  Floats random_words(int64_t rows, int64_t words, double deviation) {
    Floats result(rows, words);
    for (int64_t at = 0; at < rows * words; ++at) {
      const auto even = std::bit_cast<uint32_t>(random_value(deviation));
      const auto odd = std::bit_cast<uint32_t>(random_value(deviation));
      result(at / words, at % words) = std::bit_cast<float>(even >> 16 | odd >> 16 << 16);
    }
    return result;
  }
};

INSTANTIATE_TEST_SUITE_P(Once, Amx, ::testing::Values(0));

TEST_P(Amx, MultipliesEveryShapeOnAModelOfTheUnit) {
  for (const int64_t rows : {1, 16, 17, 32, 41, 90}) {
    for (const int64_t words : {1, 8, 16, 37}) {
      const int64_t columns = 16 * random_size(1, 5);
      const bool accumulate = random_size(0, 1) == 1;
      Floats a = random_words(rows, words, 1);
      Floats b = random_words(ceil_div(columns, 32) * words, 32, 1 / std::sqrt(2 * words));
      Floats c = accumulate ? random(rows, columns) : Floats(rows, columns);
      Exact expected = accumulate ? c.exact() : Exact(rows, columns);
      for (int64_t at = 0; at < rows * columns; ++at) {
        const int64_t i = at / columns, j = at % columns;
        for (int64_t k = 0; k < 2 * words; ++k)
          expected(i, j) +=
              0.5 * half_of_word(a(i, k / 2), k % 2) * half_of_word(b(j / 32 * words + k / 2, j % 32), k % 2);
      }
      ModelOfAmx unit;
      const int64_t stride = b.view().stride;
      AmxMultiplier(unit).multiply({a.view(), b.data(), words * stride, stride, c.view(), accumulate, 0.5F});
      EXPECT_TRUE(is_close(c, expected)) << words << " words deep";
    }
  }
}

}  // namespace
}  // namespace graft::kernels::cpu
