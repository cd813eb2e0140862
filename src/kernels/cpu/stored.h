// Views of matrices in the formats that weights are stored in, and the kernels that read one whole.
#pragma once

#include "kernels/cpu/context.h"
#include "kernels/row_encoding.h"

namespace graft::kernels::cpu {

enum class Format { kF32, kBF16, kF16, kNF4, kEncodedRows };

// Element (i, j) is number offset + i * stride + j of `data`. NF4 has two elements a byte, the even one in the high
// nibble, and a scale for every kNf4Block elements. Encoded rows are `stride` elements long.
struct Stored {
  const void* data = nullptr;
  Format format = Format::kF32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;
  int64_t offset = 0;
  const void* scales = nullptr;
  const float* code_values = kNf4Codes.data();  // The value of each of the 16 codes. FP4 differs from NF4 only here.
  const RowEncoding* encoding = nullptr;

  static Stored of(ConstMatrix matrix) {
    return {matrix.data, Format::kF32, matrix.rows, matrix.columns, matrix.stride};
  }
  Stored slice_rows(int64_t begin, int64_t count) const {
    return {data, format, count, columns, stride, offset + begin * stride, scales, code_values, encoding};
  }
  Stored slice_columns(int64_t begin, int64_t count) const {
    return {data, format, rows, count, stride, offset + begin, scales, code_values, encoding};
  }
};

// Writes `count` elements of a matrix of encoded rows, from element number `first` on. They must lie in one row.
void expand_stretch(const Stored& matrix, int64_t first, int64_t count, float* out);

// out[i] = Σ_j matrix[i][j]²
void row_squares(const Context& context, const Stored& matrix, float* out);

// Quantises a contiguous matrix of n values to NF4, as bitsandbytes does. Writes ceil(n / 2) bytes of codes, and each
// block's largest magnitude as its scale.
void quantize_nf4(const Context& context, const Stored& matrix, uint8_t* codes, float* scales);

}  // namespace graft::kernels::cpu
