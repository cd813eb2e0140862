// The encodings in which published checkpoints pack a matrix, row by row.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace graft::kernels {

// MXFP4's codes have a sign, two bits of exponent and one of mantissa.
inline constexpr std::array<float, 16> kMxfp4Codes = {0, 0.5F,  1,  1.5F,  2,  3,  4,  6,
                                                      0, -0.5F, -1, -1.5F, -2, -3, -4, -6};
inline constexpr int64_t kMxfp4Block = 32;
inline constexpr int64_t kPanelRows = 32;

// A row is a sequence of blocks, which each have `block_values` values in `block_bytes` bytes.
struct RowEncoding {
  enum class Kind {
    kFp8,    // Each byte is an E4M3 number. Each block has an f32 scale apart. A row's last block may be short.
    kMxfp4,  // Each byte has two codes, low nibble first. Each block has a byte e apart, and its scale is 2^(e - 127).
    kGgml    // One of ggml's types, whose blocks hold their own scales.
  };

  // The commonest of ggml's types have kernels of their own here.
  enum class GgmlType { kOther, kQ4_0, kQ5_0, kQ8_0, kQ4_K, kQ5_K, kQ6_K };

  Kind kind;
  std::string name;  // Such as "FP8" or "Q4_K".
  int64_t block_values;
  int64_t block_bytes;
  // ggml's function that expands whole blocks into `count` floats.
  void (*expand_blocks)(const void* blocks, float* out, int64_t count) = nullptr;
  // If this isn't empty, a row is divided into as many equal runs, and run i is stored in the place of stored_runs[i].
  std::vector<int64_t> stored_runs;
  GgmlType ggml_type = GgmlType::kOther;
  // If this is set, each kPanelRows rows are interleaved: the first four bytes of each of them come first, then the
  // next four of each, and so on. A vector then holds the same few inputs of many outputs. A block's lone f16 scale
  // takes two bytes in place of four.
  bool is_interleaved = false;

  // The offset of the byte that holds a row's value, to within a block.
  int64_t byte_of(int64_t value) const { return value * block_bytes / block_values; }

  // Calls copy(at, place, size) for each piece of the blocks [first, first + count) of an interleaved row. `at` counts
  // bytes from the first of those blocks, and `place` from the start of the matrix.
  template <class Copy>
  void for_each_piece(int64_t row, int64_t row_bytes, int64_t first, int64_t count, const Copy& copy) const {
    const int64_t lane = row % kPanelRows;
    const int64_t lone_scale = block_bytes % 4 == 0 ? -1 : ggml_type == GgmlType::kQ6_K ? block_bytes - 2 : 0;
    for (int64_t block = 0; block < count; ++block) {
      const int64_t start = (row - lane) * row_bytes + (first + block) * block_bytes * kPanelRows;
      for (int64_t at = 0; at < block_bytes; at += at == lone_scale ? 2 : 4) {
        if (at == lone_scale) {
          copy(block * block_bytes + at, start + at * kPanelRows + 2 * lane, 2);
        } else {
          copy(block * block_bytes + at, start + at * kPanelRows + 4 * lane, 4);
        }
      }
    }
  }
};

}  // namespace graft::kernels
