#pragma once

#include <memory>

#include "kernels/row_encoding.h"
#include "kernels/types.h"
#include "ops/tensor.h"

namespace graft::ops {

// A matrix [out, in], as it is stored: dense, in NF4, or as encoded rows.
struct Weight {
  Tensor values;  // f32, bf16 or f16; NF4 codes, two a byte; or [rows, bytes] of encoded rows.
  Tensor scales;  // For NF4, an f32 for each block. For encoded rows [rows, blocks], unless the blocks hold their own.
  int64_t out = 0;
  int64_t in = 0;
  bool transposed = false;  // It is stored as [in, out], as GPT-2's weights and embeddings are.
  // The value of each code, as a constant that outlives the weight. bitsandbytes' FP4 is NF4 with another table, so
  // what is said of NF4 weights holds for FP4 ones too.
  const std::array<float, 16>* code_values = &kernels::kNf4Codes;
  std::shared_ptr<const kernels::RowEncoding> encoding;

  // Copies of a frozen weight in the layouts that a backend's kernels read for x Wᵀ and for dy W. Either may be
  // undefined. With both, `values` has no elements.
  struct Prepared {
    Tensor forward, backward;
  } prepared;

  static Weight of(const Tensor& values, bool transposed = false) {
    return {values, {}, values.size(transposed ? 1 : 0), values.size(transposed ? 0 : 1), transposed};
  }
  bool is_nf4() const { return scales.defined() && !encoding; }
  bool is_packed() const { return scales.defined() || encoding; }
  // ggml's types can be read only on the CPU.
  bool is_ggml() const { return encoding && encoding->kind == kernels::RowEncoding::Kind::kGgml; }
  int64_t stored_rows() const { return transposed ? in : out; }
  int64_t stored_columns() const { return transposed ? out : in; }

  // Returns the matrix the way round in which it is stored: `values` itself, or f32 if it is packed.
  Tensor dense() const;
  Tensor expanded() const { return (transposed ? dense().t() : dense()).to(at::kFloat); }  // f32 [out, in]
  // The next two are not for NF4. The first returns some of the stored rows, in f32.
  Tensor rows_at(const Tensor& indices) const;
  Weight transpose() const { return {values, scales, in, out, !transposed, code_values, encoding}; }

  // See RowEncoding::is_interleaved. A CPU multiplies by such a weight in 8-bit integers when it decodes.
  bool is_interleaved() const { return encoding && encoding->is_interleaved; }
  bool can_interleave() const;
  // `room` has the shape and type of `values`, and becomes the result's.
  Weight interleaved(const Tensor& room) const;
};

// What bitsandbytes' double quantisation leaves of NF4 scales: 8 bits each, in groups of 256, around their mean.
Tensor double_quantized(const Tensor& scales);

}  // namespace graft::ops
