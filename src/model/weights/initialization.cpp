#include "model/weights/initialization.h"

#include <cmath>

#include "base/random.h"
#include "model/random_matrices.h"
#include "model/sharded/fully_sharded.h"

namespace graft::model {

void initialize(Decoder& decoder, const parallel::Group& group, double deviation, uint64_t seed) {
  const auto fill = [&](const Projection& projection, double own_deviation) {
    const Tensor& values = projection.weight.values;
    if (!values.defined()) return;  // The head is tied.
    const Split split = projection.partition.of_weight(projection.weight.transposed);
    const std::vector<int64_t> shape = split.whole_shape(values);
    const Tensor whole = normal_matrix(shape[0], shape[1], derive(seed, projection.name + ".weight"));
    assign(decoder.fully_sharded.get(), values, split.shard_of(whole, group).mul_(own_deviation));
  };
  for (const Projection* table : decoder.tables()) fill(*table, deviation);
  const double narrower = deviation / std::sqrt(2 * static_cast<double>(decoder.config.blocks));
  for (const Projection* projection : decoder.projections())
    fill(*projection, projection->partition.kind == Partition::Kind::kRow ? narrower : deviation);
  for (const BareParameter* bare : decoder.bare_parameters()) {
    const Split split = bare->partition.of_vector();
    const std::vector<int64_t> shape = split.whole_shape(bare->value);
    const int64_t count = c10::multiply_integers(shape);
    const uint64_t key = derive(seed, bare->name);
    const Tensor whole =
        bare->draw ? bare->draw(count, key) : normal_matrix(shape[0], count / shape[0], key) * deviation;
    assign(decoder.fully_sharded.get(), bare->value, split.shard_of(whole.view(shape), group));
  }
}

}  // namespace graft::model
