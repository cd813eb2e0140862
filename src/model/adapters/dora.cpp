#include "model/adapters/dora.h"

#include "model/sharded/unit_walk.h"

namespace graft::model {
namespace {

// |W + s B A|² = |W|² + Σ_r s B * (2 W Aᵀ + s B A Aᵀ), which never forms B A.
// `input_shards` are the ranks that each have some of W's columns.
void refresh_row_lengths(LowRank& dora, const ops::Weight& weight, const ops::Backend& backend,
                         const parallel::Group& input_shards) {
  if (!dora.base_squares.defined()) dora.base_squares = backend.row_squares(weight);
  const Tensor scaled_b = dora.b * dora.scale;
  const Tensor w_a = backend.linear(dora.a.to(backend.activations()), {{weight}}).to(at::kFloat).t();
  const Tensor change = (scaled_b * w_a.addmm(scaled_b, dora.a.mm(dora.a.t()), /*beta=*/2)).sum(1);
  const Tensor squares = dora.base_squares + change;
  input_shards.all_reduce(squares);
  dora.row_lengths = squares.sqrt();
  if (!dora.magnitude.defined()) dora.magnitude = dora.row_lengths.clone();
}

}  // namespace

void refresh_dora(Adapter& adapter, const Decoder& decoder, const ops::Backend& backend, const parallel::Group& group) {
  if (std::ranges::none_of(adapter.low_ranks, [](const auto& entry) { return entry.second.dora; })) return;
  const at::NoGradGuard no_grad;
  const parallel::Group alone;
  const auto refresh = [&](const Projection& projection, const parallel::Group& input_shards) {
    const auto found = adapter.low_ranks.find(projection.name);
    if (found != adapter.low_ranks.end() && found->second.dora)
      refresh_row_lengths(found->second, decoder.table_under(projection, adapter).weight, backend, input_shards);
  };
  // Tensor parallelism never shards a table that has a low-rank update.
  UnitWalk walk(decoder, UnitWalk::Route::kForward);
  walk.next();
  refresh(decoder.vocabulary.embedding, alone);
  if (decoder.positions) refresh(*decoder.positions, alone);
  for (const Stage& stage : decoder.stages) {
    walk.next();
    for (const Linear* linear : stage.mixer.linears()) {
      for (const Projection& part : linear->parts)
        refresh(part, part.partition.kind == Partition::Kind::kRow ? group : alone);
    }
  }
  walk.next();
  refresh(decoder.vocabulary.head, alone);
}

}  // namespace graft::model
