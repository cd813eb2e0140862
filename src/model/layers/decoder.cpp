#include "model/layers/decoder.h"

#include <ATen/ops/cross_entropy_loss.h>

#include <limits>

#include "ops/collectives.h"

namespace graft::model {
namespace {

Tensor scaled(const Tensor& x, double factor) { return factor == 1 ? x : x * factor; }

Tensor finish_logits(const Config& config, const Tensor& product) {
  return ops::soft_capped(scaled(product.to(at::kFloat), config.logit_scale), config.logit_cap);
}

bool has_dropout(const Config& config, const Adapter& adapter) {
  const auto [embedding, hidden, attention] = config.dropout;
  // PEFT has no dropout on an embedding's update.
  const auto drops = [&](const auto& entry) {
    return entry.second.dropout > 0 && entry.first != config.names.tokens && entry.first != config.names.positions;
  };
  return embedding > 0 || hidden > 0 || attention > 0 || std::ranges::any_of(adapter.low_ranks, drops);
}

// The next functions serve the const and the non-const methods alike.
std::vector<Linear*> linears_of(Stage& stage) { return stage.mixer->modules().linears; }
std::vector<const Linear*> linears_of(const Stage& stage) { return stage.mixer.linears(); }
std::vector<NormLayer*> mixer_norms_of(Stage& stage) { return stage.mixer->modules().norms; }
std::vector<const NormLayer*> mixer_norms_of(const Stage& stage) { return stage.mixer.norms(); }
std::vector<BareParameter*> bare_of(Stage& stage) { return stage.mixer->modules().bare; }
std::vector<const BareParameter*> bare_of(const Stage& stage) { return stage.mixer.bare(); }

template <class Pointer, class Self>
std::vector<Pointer> projections_of(Self& decoder) {
  std::vector<Pointer> all;
  for (auto& stage : decoder.stages) {
    for (auto* linear : linears_of(stage)) {
      for (auto& part : linear->parts) all.push_back(&part);
    }
  }
  return all;
}

template <class Pointer, class Self>
std::vector<Pointer> tables_of(Self& decoder) {
  std::vector<Pointer> all = {&decoder.vocabulary.embedding, &decoder.vocabulary.head};
  if (decoder.positions) all.push_back(&*decoder.positions);
  return all;
}

// Checkpoints store a fingerprint that depends on this order.
template <class Value, class Self>
std::vector<BasicParameter<Value>> parameters_of(Self& decoder, bool with_head) {
  std::vector<BasicParameter<Value>> all;
  const auto add_projection = [&](auto& each, int64_t block) {
    const Partition& partition = each.partition;
    all.push_back(
        {each.name + ".weight", &each.weight.values, true, partition.of_weight(each.weight.transposed), block});
    if (each.bias.defined()) all.push_back({each.name + ".bias", &each.bias, false, partition.of_vector(), block});
  };
  const auto add_norm = [&](auto& layer, int64_t block) {
    const Split split = layer.partition.of_vector();
    all.push_back({layer.name + ".weight", &layer.norm.gain, false, split, block});
    if (layer.norm.bias.defined()) all.push_back({layer.name + ".bias", &layer.norm.bias, false, split, block});
  };
  for (auto* table : decoder.tables()) {
    if (table != &decoder.vocabulary.head || with_head) add_projection(*table, -1);
  }
  add_norm(decoder.final_norm, -1);
  for (auto& stage : decoder.stages) {
    if (stage.norm) add_norm(*stage.norm, stage.block);
    for (auto* layer : mixer_norms_of(stage)) add_norm(*layer, stage.block);
    if (stage.output_norm) add_norm(*stage.output_norm, stage.block);
    for (auto* linear : linears_of(stage)) {
      for (auto& part : linear->parts) add_projection(part, stage.block);
    }
    for (auto* bare : bare_of(stage)) {
      all.push_back(
          {bare->name, &bare->value, bare->value.dim() > 1, bare->partition.of_vector(), stage.block, bare->is_mapped});
    }
  }
  return all;
}

}  // namespace

Packing Decoder::packing(const Adapter& adapter, int64_t most_tokens, bool training) const {
  const bool dropout = training && has_dropout(config, adapter);
  const bool balances = training && config.mixture.balances;
  const bool mixers_share = std::ranges::all_of(stages, [](const Stage& stage) {
    const MixerTraits traits = stage.mixer->traits();
    return !traits.mixes_tokens || traits.reads_shared_tokens;
  });
  // longrope treats the same tokens differently in each row, and load balancing counts them in each. Dropout also
  // differs from row to row, but within one row it depends on the position alone, so branches can still share a trunk.
  const bool shares = mixers_share && !balances && !config.rope_depends_on_length();
  return {.most_tokens = most_tokens,
          .shares_prefix = shares && !dropout,
          .dropout = dropout,
          .whole_rows = balances,
          .shares_trunks = shares,
          .adapter = &adapter,
          .in_lockstep = fully_sharded != nullptr};
}

Tensor Decoder::embed(const Pass& pass) const {
  const auto changes = [this](const Adapter& adapter) {
    return vocabulary.changes_embedding(adapter) || (positions && positions->is_changed_by(adapter));
  };
  const auto embed_rows = [&](const Adapter& adapter, ops::Range rows) {
    Tensor x = scaled(vocabulary.embed(pass, adapter, rows_of(pass.batch.ids, rows)), config.embedding_scale);
    if (config.normalizes_embedding) x = x * (x.square().mean(1, true) + config.norm.epsilon).rsqrt();
    if (positions) x = x + look_up(positions->under(adapter), rows_of(pass.batch.positions, rows));
    return x.to(pass.backend.activations());
  };
  const ops::Dropout dropout = pass.dropout(config.names.tokens, config.dropout.embedding);
  return pass.backend.dropout(pass.by_adapter(changes, embed_rows), dropout).value;
}

ops::TokenLosses Decoder::losses(const Pass& outputs, const Tensor& x, int64_t first, const Tensor& weights) const {
  TORCH_INTERNAL_ASSERT(outputs.runs.size() == 1);
  const Adapter& adapter = *outputs.runs[0].adapter;
  const ops::Range rows{first, x.size(0)};
  const Pass pass = outputs.over(adapter, rows.count, rows_of(outputs.dropout_seeds, rows));
  const Tensor labels = rows_of(pass.batch.labels, rows);
  // With a temperature T, cap * tanh(z / cap) / T is the same as z / T under a cap of cap / T.
  const double temperature = pass.batch.temperature;
  ops::HeadLoss loss{.cap = config.logit_cap / temperature, .weights = rows_of(weights, rows)};
  if (!vocabulary.has_plain_head(adapter)) {
    const Tensor whole_rows = scaled(logits(pass, x)[0], 1 / temperature);
    return ops::TokenLosses::of(at::cross_entropy_loss(whole_rows, labels, {}, at::Reduction::None), loss);
  }
  const Tensor normed = scaled(final_norm(pass, x).value, config.logit_scale / temperature);
  const ops::Weight head = vocabulary.head_under(adapter).weight;
  if (!vocabulary.is_sharded(adapter)) return pass.backend.head_loss(normed, head, labels, loss);
  loss.shards = &pass.group;
  return pass.backend.head_loss(ops::copy_to_shards(pass.group, normed), head,
                                labels - vocabulary.embedding.partition.first_input(), loss);
}

Tensor Decoder::logits_of_rows(const Pass& outputs, const Tensor& x, int64_t first) const {
  TORCH_INTERNAL_ASSERT(outputs.runs.size() == 1);
  const ops::Range rows{first, x.size(0)};
  return logits(outputs.over(*outputs.runs[0].adapter, rows.count, rows_of(outputs.dropout_seeds, rows)), x)[0];
}

bool Decoder::has_frozen_head(const Adapter& adapter) const {
  const ops::Norm norm = final_norm.under(adapter);
  const auto trains = [](const Tensor& tensor) { return tensor.defined() && tensor.requires_grad(); };
  return vocabulary.has_plain_head(adapter) && !trains(vocabulary.head_under(adapter).weight.values) &&
         !trains(norm.gain) && !trains(norm.bias);
}

int64_t Decoder::loss_chunk(const Adapter& adapter) const {
  return vocabulary.has_plain_head(adapter) ? std::numeric_limits<int32_t>::max() : kLogitRows;
}

std::vector<Tensor> Decoder::logits(const Pass& outputs, const Tensor& x) const {
  const ops::Activation normed = final_norm(outputs, x);
  Tensor of_base;  // The head is read once for all the runs that leave it unchanged.
  std::vector<Tensor> logits(outputs.runs.size());
  for (size_t i = 0; i < logits.size(); ++i) {
    const auto& [adapter, rows] = outputs.runs[i];
    if (rows.count == 0) continue;
    const ops::Activation own = rows_of(normed, rows);
    Tensor product;
    if (vocabulary.changes_head(*adapter)) {
      product = vocabulary.table_logits(outputs.over(*adapter, rows.count, rows_of(outputs.dropout_seeds, rows)), own);
    } else {
      if (!of_base.defined()) of_base = vocabulary.table_logits(outputs.over(no_adapter(), x.size(0)), normed);
      product = rows_of(of_base, rows);
    }
    logits[i] = finish_logits(config, vocabulary.with_token_rows(outputs, *adapter, own.value, product));
  }
  return logits;
}

std::vector<Projection*> Decoder::projections() { return projections_of<Projection*>(*this); }
std::vector<const Projection*> Decoder::projections() const { return projections_of<const Projection*>(*this); }
std::vector<Projection*> Decoder::tables() { return tables_of<Projection*>(*this); }
std::vector<const Projection*> Decoder::tables() const { return tables_of<const Projection*>(*this); }

std::vector<BareParameter*> Decoder::bare_parameters() {
  std::vector<BareParameter*> all;
  for (Stage& stage : stages) std::ranges::copy(bare_of(stage), std::back_inserter(all));
  return all;
}

bool Decoder::is_bare(const std::string& parameter) const {
  return std::ranges::any_of(stages, [&](const Stage& stage) {
    return std::ranges::count(bare_of(stage), parameter, &BareParameter::name) > 0;
  });
}

std::vector<Parameter> Decoder::parameters() { return parameters_of<Tensor>(*this, !vocabulary.is_tied(no_adapter())); }

std::vector<ConstParameter> Decoder::parameters(const Adapter& adapter) const {
  std::vector<ConstParameter> all = parameters_of<const Tensor>(*this, !vocabulary.is_tied(adapter));
  for (ConstParameter& parameter : all) parameter.tensor = &adapter.value_of(parameter.name, "", *parameter.tensor);
  return all;
}

}  // namespace graft::model
