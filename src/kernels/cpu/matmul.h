// Sums of matrix products whose right operands are read where and as they are stored.
//
// A thread widens one block of B, small enough for its L2 cache, and runs every row of A over it. So a weight is never
// expanded or copied whole, the mapped file serves both x Wᵀ and dy W, and NF4 is only another way to fill the block.
#pragma once

#include <span>
#include <vector>

#include "kernels/cpu/stored.h"

namespace graft::kernels::cpu {

// alpha * A * B, either of which may be stored transposed.
struct Term {
  ConstMatrix a;
  bool transpose_a = false;
  Stored b;
  bool transpose_b = false;
  float alpha = 1;
  bool int16 = false;  // See int16-inl.h. Not with transpose_a.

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
// number of threads or on the other rows.
void multiply(const Context& context, std::span<const Product> products);

inline void multiply(const Context& context, const Product& product) { multiply(context, {&product, 1}); }

}  // namespace graft::kernels::cpu
