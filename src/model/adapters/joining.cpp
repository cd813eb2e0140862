#include "model/adapters/joining.h"

namespace graft::model {

void refresh_joined_factors(Adapter& adapter, const Decoder& decoder, const ops::Backend& backend) {
  adapter.joined_factors.clear();
  // Fully sharded factors have values only while their stage runs, so they are joined then.
  if (!backend.joins_factors() || decoder.fully_sharded) return;
  std::vector<std::string> names;
  std::vector<std::vector<ops::LinearPart>> layers;
  for (const Stage& stage : decoder.stages) {
    for (const Linear* linear : stage.mixer.linears()) {
      const auto has_update = [&](const Projection& part) { return adapter.low_rank(part.name) != nullptr; };
      if (std::ranges::none_of(linear->parts, has_update)) continue;
      names.push_back(linear->parts[0].name);
      std::ranges::transform(linear->under(adapter), std::back_inserter(layers.emplace_back()),
                             &AdaptedProjection::as_part);
    }
  }
  const std::vector<ops::JoinedFactors> joined = backend.join_factors(layers);
  for (size_t i = 0; i < names.size(); ++i) adapter.joined_factors[names[i]] = joined[i];
}

}  // namespace graft::model
