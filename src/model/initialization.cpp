#include "model/initialization.h"

#include <numbers>

#include "base/random.h"

namespace graft::model {

Tensor uniform_matrix(int64_t rows, int64_t columns, uint64_t key) {
  Tensor matrix = at::empty({rows, columns}, at::kFloat);
  auto* values = matrix.data_ptr<float>();
  for (int64_t i = 0; i < rows * columns; ++i) values[i] = uniform(derive(key, i));
  return matrix;
}

// Box and Muller's transform, a piece at a time, since a table may be a large part of memory.
Tensor normal_matrix(int64_t rows, int64_t columns, uint64_t key) {
  constexpr int64_t kPiece = 1 << 18;
  Tensor matrix = uniform_matrix(rows, columns, derive(key, "radius")).neg_().log1p_().mul_(-2).sqrt_();
  uint64_t index = 0;
  for (const Tensor& piece : matrix.view(-1).split(kPiece))
    piece.mul_(uniform_matrix(1, piece.numel(), derive(key, index++)).view(-1).mul_(2 * std::numbers::pi).cos_());
  return matrix;
}

void initialize(Decoder& decoder, const parallel::Group& group, double deviation, uint64_t seed) {
  const Config& config = decoder.config;
  for (const auto& [name, tensor, decays, split, block] : decoder.base_parameters()) {
    if (tensor->dim() != 2) continue;
    const bool adds =
        name.ends_with(config.names.attention_out + ".weight") || name.ends_with(config.names.mlp_out + ".weight");
    const std::vector<int64_t> shape = split.whole_shape(*tensor);
    data_of(*tensor)
        .copy_(split.part_of(normal_matrix(shape[0], shape[1], derive(seed, name)), group))
        .mul_(adds ? deviation / std::sqrt(2 * static_cast<double>(config.blocks)) : deviation);
  }
}

}  // namespace graft::model
