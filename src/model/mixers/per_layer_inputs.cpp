#include "model/mixers/per_layer_inputs.h"

#include <cmath>
#include <numbers>

#include "formats/weights_file.h"
#include "model/layers/vocabulary.h"

namespace graft::model {
namespace {

constexpr const char* kLoan = "per_layer_inputs";

// An RMSNorm of y / sqrt(H) is the RMSNorm of y whose epsilon is H times as large.
NormStyle unscaled_norm(const Config& config) {
  return {.epsilon = config.norm.epsilon * static_cast<double>(config.hidden)};
}

}  // namespace

PerLayerEmbedding::PerLayerEmbedding(BlockLoader& body, const PerLayerInputConfig& config)
    : width_(config.width),
      table_(body.table(config.table, config.vocabulary, body.config().blocks * width_)),
      projection_(body.replicated(config.projection, body.config().hidden, body.config().blocks * width_)),
      norm_(body.replicated_norm(config.projection_norm, width_, unscaled_norm(body.config()))) {}

MixerMemory PerLayerEmbedding::memory(const Adapter& adapter, int64_t ranks) const {
  const int64_t width = projection_.width();
  return {.stored = width + projection_.adapter_values(adapter, ranks), .working = 2 * width, .lent = 2 * width};
}

Tensor PerLayerEmbedding::partial(const MixerCall& call, const ops::Activation& x) const {
  const Pass& pass = call.pass;
  const Tensor rows = look_up({table_.as_table()}, pass.batch.ids, pass.config.padding_token);
  formats::release_pages(table_.value);  // This also checks that the rows came from an unchanged file.
  const Tensor normed = norm_.by_head(pass, projection_(pass, x, &call.overlap.in).value).value;
  const Tensor inputs = normed.add(rows, std::sqrt(static_cast<double>(width_))).div_(std::numbers::sqrt2);
  return pass.lend(kLoan, inputs.type_as(normed), x.value.new_zeros(x.value.sizes()));
}

PerLayerGate::PerLayerGate(BlockLoader& block, const PerLayerInputConfig& config)
    : slice_{block.index() * config.width, config.width},
      gate_(block.column_parallel({config.gate}, block.config().hidden, {config.width})),
      out_(block.row_parallel(config.out, config.width)) {}

MixerMemory PerLayerGate::memory(const Adapter& adapter, int64_t ranks) const {
  const int64_t width = slice_.count / ranks;
  return {.stored = width + gate_.adapter_values(adapter, ranks) + out_.adapter_values(adapter, ranks),
          .working = 4 * width};
}

Tensor PerLayerGate::partial(const MixerCall& call, const ops::Activation& x) const {
  const Pass& pass = call.pass;
  const Partition& partition = gate_.parts[0].partition;
  const ops::Activation gate = gate_(pass, x, &call.overlap.in);
  const int64_t first = slice_.first + shard_begin(slice_.count, partition.rank, partition.ranks);
  const ops::Activation both = pass.backend.side_by_side({gate, pass.borrow(kLoan, {first, gate.value.size(1)})});
  return out_.partial(pass, pass.backend.activate(both, pass.config.mlp.nonlinearity, /*gated=*/true),
                      &call.overlap.out);
}

}  // namespace graft::model
