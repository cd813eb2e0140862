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

// A row is a sequence of blocks, which each have `block_values` values in `block_bytes` bytes.
struct RowEncoding {
  enum class Kind {
    kFp8,    // Each byte is an E4M3 number. Each block has an f32 scale apart. A row's last block may be short.
    kMxfp4,  // Each byte has two codes, low nibble first. Each block has a byte e apart, and its scale is 2^(e - 127).
    kGgml    // One of ggml's types, whose blocks hold their own scales.
  };

  // The commonest of ggml's types have vectorised code here, which can also expand a part of a block.
  enum class GgmlType { kOther, kQ8_0, kQ4_K, kQ5_K, kQ6_K };

  Kind kind;
  std::string name;  // Such as "FP8" or "Q4_K".
  int64_t block_values;
  int64_t block_bytes;
  // ggml's function that expands whole blocks into `count` floats.
  void (*expand_blocks)(const void* blocks, float* out, int64_t count) = nullptr;
  // If this isn't empty, a row is divided into as many equal runs, and run i is stored in the place of stored_runs[i].
  std::vector<int64_t> stored_runs;
  GgmlType ggml_type = GgmlType::kOther;

  // The offset of the byte that holds a row's value, to within a block.
  int64_t byte_of(int64_t value) const { return value * block_bytes / block_values; }
};

}  // namespace graft::kernels
