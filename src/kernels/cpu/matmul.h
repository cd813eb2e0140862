// Sums of matrix products.
//
// A thread takes one block of B, small enough for its L2 cache, and runs every row of A over it. It fills the block
// from B as that is stored, so a weight needs no second copy, one serves both x Wᵀ and dy W, and NF4 is only another
// way to fill the block. Where memory allows, a frozen weight's blocks are instead prepared once. The results are the
// same bits.
#pragma once

#include <span>
#include <vector>

#include "kernels/cpu/arithmetic.h"
#include "kernels/cpu/stored.h"

namespace graft::kernels::cpu {

// Any slice of a right operand in integers starts at a multiple of these, if it is to be rounded as the whole is.
inline constexpr int64_t kSliceColumns = 32;
inline constexpr int64_t kSliceDepth = 1280;

// A right operand [depth, columns] in the layout that the integer tiles read, or a slice of one.
struct Prepared {
  const float* data = nullptr;  // Null if there is none.
  int64_t whole_depth = 0;
  int64_t first_depth = 0;
  int64_t first_column = 0;

  Prepared from_depth(int64_t first) const { return {data, whole_depth, first_depth + first, first_column}; }
  Prepared from_column(int64_t first) const { return {data, whole_depth, first_depth, first_column + first}; }
};

// The size, in floats, of the room that `prepare` needs.
int64_t prepared_size(int64_t depth, int64_t columns, Arithmetic arithmetic);
// `room` is aligned to 64 bytes, and must outlive the result.
Prepared prepare(const Context& context, const Stored& b, bool transpose_b, Arithmetic arithmetic, float* room);

// alpha * A * B, either of which may be stored transposed.
struct Term {
  ConstMatrix a;
  bool transpose_a = false;
  Stored b;
  bool transpose_b = false;
  float alpha = 1;
  Arithmetic arithmetic = Arithmetic::kFp32;  // Integers are not for transpose_a.
  Prepared prepared;                          // If it has data, B's own isn't read.

  int64_t depth() const { return transpose_a ? a.rows : a.columns; }
};

// C = Σ terms, or C += Σ terms. The terms are added while a tile of C is in cache, which is what folds an adapter
// into its base product. There is at least one, of depth at least 1.
struct Product {
  Matrix c;
  std::vector<Term> terms;
  bool accumulate = false;
};

// The products run side by side, so none may write what another reads or writes. A row of C doesn't depend on the
// number of threads or on the other rows. Those that run `afterwards` may read the results of the first. A left operand
// that the two lists share is rounded only once, so the first must not write to it.
void multiply(const Context& context, std::span<const Product> products, std::span<const Product> afterwards = {});

inline void multiply(const Context& context, const Product& product) { multiply(context, {&product, 1}); }

}  // namespace graft::kernels::cpu
