#include "kernels/cpu/interleaved.h"

#include <cmath>
#include <cstring>

#include "kernels/support.h"

namespace graft::kernels::cpu {
namespace {

using Type = RowEncoding::GgmlType;

constexpr uint16_t kBlockScale = 0x1400;  // 2^-10, as an f16.

// Expands one block of Q4_0 or Q5_0 whose scale is kBlockScale.
template <int kBits>
void expand_small_block(const void* block, float* out, int64_t /*count*/) {
  const auto* bytes = static_cast<const uint8_t*>(block) + 2;
  for (int i = 0; i < 32; ++i) {
    const int fifth = kBits == 5 ? (bytes[i / 8] >> (i % 8) & 1) << 4 : 0;
    const int code = (bytes[(kBits == 5 ? 4 : 0) + i % 16] >> (i / 16 * 4) & 15) | fifth;
    out[i] = static_cast<float>(code - (1 << (kBits - 1))) / 1024;
  }
}

struct Case {
  Type type;
  int64_t block_values, block_bytes;
  std::vector<int64_t> scales_at;
  void (*expand)(const void*, float*, int64_t) = nullptr;
};

Exact values_of(const std::vector<uint8_t>& bytes, const RowEncoding& encoding, int64_t rows, int64_t columns) {
  const Stored stored{.data = bytes.data(),
                      .format = Format::kEncodedRows,
                      .rows = rows,
                      .columns = columns,
                      .stride = columns,
                      .encoding = &encoding};
  Exact exact(rows, columns);
  std::vector<float> row(columns);
  for (int64_t i = 0; i < rows; ++i) {
    expand_stretch(stored, i * columns, columns, row.data());
    std::ranges::copy(row, &exact(i, 0));
  }
  return exact;
}

using Interleaved = Kernels;
GRAFT_ON_EVERY_TARGET(Interleaved);

TEST_P(Interleaved, ProductsEqualThoseOfTheExpandedWeights) {
  const Case cases[] = {{Type::kQ4_0, 32, 18, {0}, expand_small_block<4>},
                        {Type::kQ5_0, 32, 22, {0}, expand_small_block<5>},
                        {Type::kQ8_0, 32, 34, {0}},
                        {Type::kQ4_K, 256, 144, {0, 2}},
                        {Type::kQ5_K, 256, 176, {0, 2}},
                        {Type::kQ6_K, 256, 210, {208}}};
  constexpr int64_t kOutputs = 2 * kPanelRows;
  for (const Case& each : cases) {
    const int64_t blocks = random_size(2, 3), columns = blocks * each.block_values,
                  row_bytes = blocks * each.block_bytes;
    RowEncoding encoding{RowEncoding::Kind::kGgml, "", each.block_values, each.block_bytes, each.expand, {}, each.type};
    std::vector<uint8_t> plain(kOutputs * row_bytes), mixed(plain.size());
    for (uint8_t& byte : plain) byte = static_cast<uint8_t>(random_size(0, 255));
    for (int64_t block = 0; block < kOutputs * blocks; ++block) {
      for (const int64_t at : each.scales_at) {
        const auto scale = static_cast<uint16_t>(each.expand != nullptr ? kBlockScale : random_size(0x0400, 0x0800));
        std::memcpy(&plain[block * each.block_bytes + at], &scale, sizeof scale);
      }
    }
    const Exact weights = values_of(plain, encoding, kOutputs, columns);
    encoding.is_interleaved = true;
    for (int64_t row = 0; row < kOutputs; ++row) {
      encoding.for_each_piece(row, row_bytes, 0, blocks, [&](int64_t at, int64_t place, size_t size) {
        std::memcpy(&mixed[place], &plain[row * row_bytes + at], size);
      });
    }
    EXPECT_EQ(values_of(mixed, encoding, kOutputs, columns).values, weights.values);

    for (const int64_t rows : {1, 5, 37}) {
      // Each group's values are whole multiples of its scale, so rounding loses nothing. The first row's are extreme.
      Floats a(rows, columns), c(rows, kOutputs);
      for (int64_t i = 0; i < rows * columns; ++i) {
        const int64_t code = i % 32 == 7 || i < columns ? 127 : random_size(0, 254) - 127;
        a(i / columns, i % columns) =
            std::ldexp(static_cast<float>(i / 32 % 5 == 4 ? 0 : code), static_cast<int>(i / 32 % 3) - 10);
      }
      const Stored b{.data = mixed.data(),
                     .format = Format::kEncodedRows,
                     .rows = kOutputs,
                     .columns = columns,
                     .stride = columns,
                     .encoding = &encoding};
      multiply_interleaved(on_threads(2), std::array{PlainProduct{c.view(), a.view(), b}});
      EXPECT_TRUE(is_close(c, Exact(rows, kOutputs).add_product(a.exact(), weights.transposed())))
          << each.block_bytes << "-byte blocks, " << rows << " rows";
    }
  }
}

}  // namespace
}  // namespace graft::kernels::cpu
