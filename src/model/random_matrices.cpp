#include "model/random_matrices.h"

#include <numbers>

#include "base/random.h"

namespace graft::model {

Tensor uniform_matrix(int64_t rows, int64_t columns, uint64_t key) {
  Tensor matrix = at::empty({rows, columns}, at::kFloat);
  auto* values = matrix.data_ptr<float>();
  for (int64_t i = 0; i < rows * columns; ++i) values[i] = uniform(derive(key, i));
  return matrix;
}

// This is the Box-Muller transform. It works a piece at a time, since a table may be a large part of memory.
Tensor normal_matrix(int64_t rows, int64_t columns, uint64_t key) {
  constexpr int64_t kPiece = 1 << 18;
  Tensor matrix = uniform_matrix(rows, columns, derive(key, "radius")).neg_().log1p_().mul_(-2).sqrt_();
  uint64_t index = 0;
  for (const Tensor& piece : matrix.view(-1).split(kPiece))
    piece.mul_(uniform_matrix(1, piece.numel(), derive(key, index++)).view(-1).mul_(2 * std::numbers::pi).cos_());
  return matrix;
}

}  // namespace graft::model
