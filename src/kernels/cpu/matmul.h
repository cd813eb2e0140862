// Matrix multiplication, C = Σ A B, in fp32, bf16, int16 or int8. The inner dimension is called the depth.
//
// A thread takes one block of B, small enough for its L2 cache, and runs every row of A over it. It packs the block
// from B as B is stored. So a weight needs no second copy, the same weight serves both x Wᵀ and dy W, and NF4 is only
// one more format to pack from. Where memory allows, a frozen weight's blocks are instead packed once in advance
// ("prepared"). The results are bit-identical either way.
#pragma once

#include <span>
#include <vector>

#include "kernels/cpu/arithmetic.h"
#include "kernels/cpu/stored.h"

namespace graft::kernels::cpu {

// In integer arithmetic, a slice of a right operand is rounded exactly as the whole is only if it starts at a multiple
// of these.
inline constexpr int64_t kSliceColumns = 32;
inline constexpr int64_t kSliceDepth = 1280;

// A right operand [depth, columns] in the layout that the integer tiles read, or a slice of one.
struct Prepared {
  const float* data = nullptr;  // Null if the operand hasn't been prepared.
  int64_t whole_depth = 0;
  int64_t first_depth = 0;
  int64_t first_column = 0;

  Prepared from_depth(int64_t first) const { return {data, whole_depth, first_depth + first, first_column}; }
  Prepared from_column(int64_t first) const { return {data, whole_depth, first_depth, first_column + first}; }
};

// Returns the number of floats that `prepare` needs in `room`.
int64_t prepared_size(int64_t depth, int64_t columns, Arithmetic arithmetic);
// Packs B into `room`, which must be aligned to 64 bytes and outlive the result.
Prepared prepare(const Context& context, const Stored& b, bool transpose_b, Arithmetic arithmetic, float* room);

// The term alpha * A * B. Either matrix may be stored transposed.
struct Term {
  ConstMatrix a;
  bool transpose_a = false;
  Stored b;
  bool transpose_b = false;
  float alpha = 1;
  Arithmetic arithmetic = Arithmetic::kFp32;  // Integer arithmetic doesn't support transpose_a.
  Prepared prepared;                          // If this has data, it is read in place of b's values.

  int64_t depth() const { return transpose_a ? a.rows : a.columns; }
};

// C = Σ terms, or C += Σ terms. The terms are added while a tile of C is in cache, which is what fuses an adapter with
// its base product. There must be at least one term, and each must have a depth of at least 1.
struct Product {
  Matrix c;
  std::vector<Term> terms;
  bool accumulate = false;
};

// Runs `products` in parallel, so none may write what another reads or writes. Then runs `afterwards`, which may read
// their results. A left operand that is in both lists is rounded only once, so the first list must not write to it. A
// row of C doesn't depend on the number of threads or on the other rows.
void multiply(const Context& context, std::span<const Product> products, std::span<const Product> afterwards = {});

inline void multiply(const Context& context, const Product& product) { multiply(context, {&product, 1}); }

}  // namespace graft::kernels::cpu
