#include "model/decoder.h"

#include <ATen/ops/cross_entropy_loss.h>

#include <limits>

#include "model/rope_turns.h"

namespace graft::model {
namespace {

// An adapted head forms whole rows of logits. This many keep them small, and still repay reading the head.
constexpr int64_t kLogitRows = 128;

Tensor scaled(const Tensor& x, double factor) { return factor == 1 ? x : x * factor; }

Tensor logits_with(const Decoder& decoder, const Pass& pass, const Tensor& x, const Tensor& noise) {
  const Config& config = decoder.config;
  const Tensor raw = decoder.vocabulary.logits(config, pass.backend, decoder.final_norm(pass.backend, x), noise);
  return ops::soft_capped(scaled(raw, config.logit_scale), config.logit_cap);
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

Pass Decoder::begin(const ops::Backend& backend, const Batch& batch) const {
  const auto turns = [&](const std::optional<Rope>& rope) {
    return rope ? rope_turns(*rope, batch.positions, batch.row_lengths) : Tensor();
  };
  return {config, backend, batch, turns(config.rope), turns(config.window_rope)};
}

Tensor Decoder::embed(const Pass& pass) const {
  Tensor x = scaled(vocabulary.embed(config, pass.batch.ids), config.embedding_scale);
  if (positions) x = x + look_up(*positions, pass.batch.positions);
  return pass.backend.dropout(x, dropout_at(config.names.tokens, config.dropout.embedding, pass.batch.noise)).value;
}

Tensor Decoder::summed_loss(const Pass& pass, const Tensor& x, int64_t first) const {
  const Batch& batch = pass.batch;
  const Tensor labels = batch.labels.narrow(0, first, x.size(0));
  if (vocabulary.has_plain_head(config)) {
    return pass.backend.head_loss(scaled(final_norm(pass.backend, x).value, config.logit_scale),
                                  vocabulary.head_in_use(config).weight, labels, config.logit_cap);
  }
  const Tensor noise = batch.noise.defined() ? batch.noise.take(batch.outputs.narrow(0, first, x.size(0))) : Tensor();
  return at::cross_entropy_loss(logits_with(*this, pass, x, noise), labels, {}, at::Reduction::Sum);
}

int64_t Decoder::loss_chunk() const {
  return vocabulary.has_plain_head(config) ? std::numeric_limits<int32_t>::max() : kLogitRows;
}

Tensor Decoder::logits(const Pass& pass, const Tensor& x) const { return logits_with(*this, pass, x, {}); }

Packing Decoder::packing(int64_t most_tokens, bool training) const {
  const bool dropout = training && has_dropout(*this);
  const bool balances = training && config.mixture.balances;
  // Dropout and longrope treat the same tokens differently in each row, and balancing counts them in each.
  const bool shares = !dropout && !balances && !(config.rope && config.rope->depends_on_length());
  return {most_tokens, shares, dropout, balances};
}

std::vector<Projection*> Decoder::projections() {
  std::vector<Projection*> all;
  const auto add = [&](Linear& in, Linear& out) {
    for (Linear* linear : {&in, &out}) {
      for (Projection& part : linear->parts) all.push_back(&part);
    }
  };
  for (Stage& stage : stages) {
    add(stage.in, stage.out);
    for (Expert& expert : stage.experts.each) add(expert.in, expert.out);
  }
  return all;
}

std::vector<Projection*> Decoder::tables() {
  std::vector<Projection*> all = {&vocabulary.embedding, &vocabulary.head};
  if (positions) all.push_back(&*positions);
  return all;
}

std::vector<Parameter> Decoder::base_parameters() {
  std::vector<Parameter> all;
  const auto add = [&](const std::string& module, Tensor& weight, Tensor& bias, bool decays) {
    all.push_back({module + ".weight", &weight, decays});
    if (bias.defined()) all.push_back({module + ".bias", &bias, false});
  };
  const auto add_norm = [&](NormLayer& layer) { add(layer.name, layer.norm.gain, layer.norm.bias, false); };
  for (Projection* table : tables()) {
    if (table != &vocabulary.head || !config.tied_head) add(table->name, table->weight.values, table->bias, true);
  }
  add_norm(final_norm);
  for (Stage& stage : stages) {
    add_norm(stage.norm);
    for (std::optional<NormLayer>* layer : {&stage.query_norm, &stage.key_norm, &stage.output_norm}) {
      if (*layer) add_norm(**layer);
    }
  }
  for (Projection* projection : projections()) add(projection->name, projection->weight.values, projection->bias, true);
  return all;
}

void Decoder::refresh(const ops::Backend& backend) {
  if (config.tied_head) vocabulary.head.weight = vocabulary.head_in_use(config).weight;  // DoRA measures it.
  for (Projection* table : tables()) table->refresh(backend);
  for (Projection* projection : projections()) projection->refresh(backend);
}

}  // namespace graft::model
