#include "model/decoder.h"

#include <ATen/ops/cross_entropy_loss.h>

#include <limits>

#include "model/rope_turns.h"
#include "ops/collectives.h"

namespace graft::model {
namespace {

// An adapted head forms whole rows of logits. This many keep them small, and still repay reading the head.
constexpr int64_t kLogitRows = 128;

Tensor scaled(const Tensor& x, double factor) { return factor == 1 ? x : x * factor; }

Tensor logits_with(const Decoder& decoder, const Pass& pass, const Tensor& x, const Tensor& noise) {
  const ops::Activation normed = decoder.final_norm(pass.backend, x);
  return decoder.finish_logits(decoder.vocabulary.logits(decoder.config, pass.backend, normed, noise).to(at::kFloat));
}

bool has_dropout(const Decoder& decoder) {
  const auto [embedding, hidden, attention] = decoder.config.dropout;
  const auto drops = [](const Projection& part) { return part.adapter && part.adapter->dropout > 0; };
  return embedding > 0 || hidden > 0 || attention > 0 || drops(decoder.vocabulary.head) ||
         std::ranges::any_of(decoder.stages, [&](const Stage& stage) {
           return std::ranges::any_of(stage.in.parts, drops) || std::ranges::any_of(stage.out.parts, drops);
         });
}

}  // namespace

Pass Decoder::begin(const ops::Backend& backend, const parallel::Group& group, const Batch& batch) const {
  const auto turns = [&](const std::optional<Rope>& rope) {
    return rope ? rope_turns(*rope, batch.positions, batch.row_lengths) : Tensor();
  };
  return {config, backend, group, batch, turns(config.rope), turns(config.window_rope)};
}

Tensor Decoder::embed(const Pass& pass) const {
  Tensor x = scaled(vocabulary.embed(config, pass.group, pass.batch.ids), config.embedding_scale);
  if (positions) x = x + look_up(*positions, pass.batch.positions);
  x = x.to(pass.backend.activations());
  return pass.backend.dropout(x, dropout_at(config.names.tokens, config.dropout.embedding, pass.batch.noise)).value;
}

Tensor Decoder::summed_loss(const Pass& pass, const Tensor& x, int64_t first) const {
  const Batch& batch = pass.batch;
  const Tensor labels = batch.labels.narrow(0, first, x.size(0));
  if (vocabulary.has_plain_head(config)) {
    const Tensor normed = scaled(final_norm(pass.backend, x).value, config.logit_scale);
    const ops::Weight head = vocabulary.head_in_use(config).weight;
    if (!vocabulary.is_sharded()) return pass.backend.head_loss(normed, head, labels, {config.logit_cap});
    return pass.backend.head_loss(ops::copy_to_shards(pass.group, normed), head,
                                  labels - vocabulary.embedding.cut.first_input, {config.logit_cap, &pass.group});
  }
  const Tensor noise = batch.noise.defined() ? batch.noise.take(batch.outputs.narrow(0, first, x.size(0))) : Tensor();
  return at::cross_entropy_loss(logits_with(*this, pass, x, noise), labels, {}, at::Reduction::Sum);
}

int64_t Decoder::loss_chunk() const {
  return vocabulary.has_plain_head(config) ? std::numeric_limits<int32_t>::max() : kLogitRows;
}

Tensor Decoder::logits(const Pass& pass, const Tensor& x) const {
  const Cut& cut = vocabulary.head.cut;
  return Split{vocabulary.is_sharded() ? 1 : -1, cut.sections}.whole_of(logits_with(*this, pass, x, {}), pass.group);
}

Tensor Decoder::finish_logits(const Tensor& product) const {
  return ops::soft_capped(scaled(product, config.logit_scale), config.logit_cap);
}

Packing Decoder::packing(int64_t most_tokens, bool training) const {
  const bool dropout = training && has_dropout(*this);
  const bool balances = training && config.mixture.balances;
  // Dropout and longrope treat the same tokens differently in each row, and balancing counts them in each.
  // Within one row, dropout depends on the position alone.
  const bool shares = !balances && !(config.rope && config.rope->depends_on_length());
  return {.most_tokens = most_tokens,
          .shares_prefix = shares && !dropout,
          .dropout = dropout,
          .whole_rows = balances,
          .shares_trunks = shares};
}

std::vector<Projection*> Decoder::projections() {
  std::vector<Projection*> all;
  for (Stage& stage : stages) std::ranges::copy(stage.projections(), std::back_inserter(all));
  return all;
}

std::vector<Projection*> Decoder::tables() {
  std::vector<Projection*> all = {&vocabulary.embedding, &vocabulary.head};
  if (positions) all.push_back(&*positions);
  return all;
}

std::vector<Parameter> Decoder::base_parameters() {
  std::vector<Parameter> all;
  const auto add_projection = [&](Projection& each, int64_t block) {
    all.push_back(
        {each.name + ".weight", &each.weight.values, true, each.cut.of_weight(each.weight.transposed), block});
    if (each.bias.defined()) all.push_back({each.name + ".bias", &each.bias, false, each.cut.of_vector(), block});
  };
  const auto add_norm = [&](NormLayer& layer, int64_t block) {
    const Split split{.partial_gradient = layer.partial_gradient};
    all.push_back({layer.name + ".weight", &layer.norm.gain, false, split, block});
    if (layer.norm.bias.defined()) all.push_back({layer.name + ".bias", &layer.norm.bias, false, split, block});
  };
  for (Projection* table : tables()) {
    if (table != &vocabulary.head || !config.tied_head) add_projection(*table, -1);
  }
  add_norm(final_norm, -1);
  for (Stage& stage : stages) {
    add_norm(stage.norm, stage.block);
    for (std::optional<NormLayer>* layer : {&stage.query_norm, &stage.key_norm, &stage.output_norm}) {
      if (*layer) add_norm(**layer, stage.block);
    }
    for (Projection* projection : stage.projections()) add_projection(*projection, stage.block);
  }
  return all;
}

void Decoder::refresh(const ops::Backend& backend, const parallel::Group& group) {
  if (config.tied_head) vocabulary.head.weight = vocabulary.head_in_use(config).weight;  // DoRA measures it.
  for (Projection* table : tables()) table->refresh(backend, group);
  for (Projection* projection : projections()) projection->refresh(backend, group);
}

}  // namespace graft::model
