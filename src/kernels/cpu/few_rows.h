// Matrix products for generation, where A has so few rows that reading B is most of the work. B is read once, in order
// and as it is stored, without the packing that matmul.h does.
#pragma once

#include <span>

#include "kernels/cpu/stored.h"

namespace graft::kernels::cpu {

// From this many rows of A on, packing B pays off, and `multiply` is faster.
inline constexpr int64_t kManyRows = 48;

struct PlainProduct {
  Matrix c;
  ConstMatrix a;
  Stored b;
};

// The products run in parallel. One that has at least kManyRows rows is passed to `multiply`.
void multiply_transposed(const Context& context, std::span<const PlainProduct> products);  // C = A Bᵀ
void add_products(const Context& context, std::span<const PlainProduct> products);         // C += A B, with B in f32

}  // namespace graft::kernels::cpu
