#include "model/adapters/merging.h"

#include <ATen/ops/constant_pad_nd.h>

#include <set>

#include "formats/weights_file.h"
#include "model/families/families.h"
#include "model/sharded/fully_sharded.h"

namespace graft::model {
namespace {

// Returns f32 [out, in], or [in, out] if `transposed`, and never the weight's own memory.
Tensor merged_weight(AdaptedProjection projection, bool transposed, const FullySharded* sharded) {
  const at::NoGradGuard no_grad;
  projection.weight = gathered(sharded, projection.weight);
  const Tensor expanded = projection.weight.expanded();
  Tensor merged = transposed ? expanded.t() : expanded;
  merged =
      merged.is_alias_of(projection.weight.values) ? merged.clone(at::MemoryFormat::Contiguous) : merged.contiguous();
  formats::release_pages(projection.weight.values);
  if (!projection.low_rank) return merged;
  const LowRank& update = *projection.low_rank;
  const Tensor by_output = transposed ? merged.t() : merged;
  by_output.addmm_(update.b, update.a, /*beta=*/1, update.scale);
  if (update.dora) by_output.mul_(update.gain().unsqueeze(1));
  return merged;
}

// A lora_bias needs a bias to merge into, which some families have as a setting. Returns the settings to turn on.
std::set<std::string> needed_bias_settings(const Decoder& decoder, const Adapter& adapter) {
  const auto has_lora_bias = [&](const Projection& part) {
    const LowRank* low_rank = adapter.low_rank(part.name);
    return low_rank != nullptr && low_rank->bias.defined();
  };
  std::set<std::string> settings;
  for (const Stage& stage : decoder.stages) {
    for (const Linear* linear : stage.mixer.linears()) {
      if (!linear->bias_setting.empty() && std::ranges::any_of(linear->parts, has_lora_bias))
        settings.insert(linear->bias_setting);
    }
  }
  return settings;
}

class Merger {
 public:
  Merger(const Decoder& decoder, const Adapter& adapter)
      : decoder_(decoder), adapter_(adapter), bias_settings_(needed_bias_settings(decoder, adapter)) {}

  MergedModel merge() && {
    const Vocabulary& vocabulary = decoder_.vocabulary;
    const int64_t tokens = decoder_.vocabulary_size(adapter_);
    const bool stays_tied = vocabulary.is_tied(adapter_) && adapter_.low_rank(vocabulary.embedding.name) == nullptr &&
                            adapter_.low_rank(vocabulary.head.name) == nullptr && !adapter_.head_rows.defined();
    add_table(vocabulary.embedding, adapter_.embedding_rows, tokens);
    if (decoder_.positions) add_table(*decoder_.positions, {}, decoder_.config.max_positions);
    for (const Stage& stage : decoder_.stages) {
      if (stage.norm) add_norm(*stage.norm);
      for (const NormLayer* norm : stage.mixer.norms()) add_norm(*norm);
      if (stage.output_norm) add_norm(*stage.output_norm);
      for (const Linear* linear : stage.mixer.linears()) add_linear(*linear);
      for (const BareParameter* bare : stage.mixer.bare()) add_bare(*bare);
    }
    add_norm(decoder_.final_norm);
    if (!stays_tied) add_table(vocabulary.head, vocabulary.head_rows(adapter_), tokens);

    Json changes = {{"vocab_size", tokens}, {"tie_word_embeddings", stays_tied}};
    for (const std::string& setting : bias_settings_) changes[setting] = true;
    const Settings settings(decoder_.config.json_with(changes), decoder_.config.place);
    return {read_config(settings), std::move(tensors_), decoder_.carried, decoder_.config.quantization.fp8_block};
  }

 private:
  void add_vector(const std::string& name, const Tensor& vector) {
    if (vector.defined()) tensors_.push_back({name, vector.sizes().vec(), [vector] { return data_of(vector); }});
  }

  void add_bare(const BareParameter& bare) {
    const ops::Weight table = bare.encoding ? bare.as_table() : ops::Weight{bare.value};
    tensors_.push_back({bare.name, bare.encoding ? std::vector{table.in, table.out} : bare.value.sizes().vec(),
                        [table, sharded = decoder_.fully_sharded] {
                          const ops::Weight whole = gathered(sharded.get(), table);
                          Tensor copy = whole.is_packed() ? whole.dense()
                                                          : data_of(whole.values).clone(at::MemoryFormat::Contiguous);
                          formats::release_pages(table.values);
                          return copy;
                        }});
  }

  void add_norm(const NormLayer& layer) {
    add_vector(layer.name + ".weight", adapter_.value_of(layer.name, ".weight", layer.norm.gain));
    add_vector(layer.name + ".bias", adapter_.value_of(layer.name, ".bias", layer.norm.bias));
  }

  void add_table(const Projection& base, const TokenRows& rows, int64_t count) {
    const AdaptedProjection table = decoder_.table_under(base, adapter_);
    if (table.total_bias().defined()) refuse_bias(base);
    tensors_.push_back({base.name + ".weight",
                        {count, decoder_.config.hidden},
                        [table, rows, count, sharded = decoder_.fully_sharded] {
                          Tensor merged = merged_weight(table, table.weight.transposed, sharded.get());
                          if (!rows.defined()) return merged;
                          merged = at::constant_pad_nd(merged, {0, 0, 0, count - merged.size(0)});
                          return merged.index_copy_(0, rows.ids, data_of(rows.values));
                        }});
  }

  void add_linear(const Linear& linear) {
    const bool transposed = linear.is_saved_transposed;
    const std::vector<AdaptedProjection> parts = linear.under(adapter_);
    for (size_t i = 0; i < parts.size(); ++i) {
      const Projection& base = linear.parts[i];
      const int64_t out = parts[i].weight.out;
      const int64_t in = parts[i].weight.in;
      tensors_.push_back({base.name + ".weight",
                          {transposed ? in : out, transposed ? out : in},
                          [part = parts[i], transposed, sharded = decoder_.fully_sharded] {
                            return merged_weight(part, transposed, sharded.get());
                          }});
      const Tensor bias = parts[i].total_bias();
      const bool has_bias = base.bias.defined() || bias_settings_.contains(linear.bias_setting);
      if (!has_bias && bias.defined()) refuse_bias(base);
      if (has_bias) add_vector(base.name + ".bias", bias.defined() ? bias : at::zeros({out}, at::kFloat));
    }
  }

  [[noreturn]] void refuse_bias(const Projection& projection) const {
    throw InputError("the adapter's lora_bias can't be merged: {} has no bias in the {} architecture", projection.name,
                     decoder_.config.family);
  }

  const Decoder& decoder_;
  const Adapter& adapter_;
  std::set<std::string> bias_settings_;
  std::vector<MergedTensor> tensors_;
};

}  // namespace

MergedModel merge(const Decoder& decoder, const Adapter& adapter) {
  const at::NoGradGuard no_grad;
  const Adapter whole = gathered(decoder.fully_sharded.get(), adapter);
  return Merger(decoder, whole).merge();
}

LowRank rows_as_low_rank(const ops::Weight& table, const TokenRows& rows) {
  const Tensor change = data_of(rows.values) - table.rows_at(rows.ids);
  const Tensor one_hot = at::arange(table.stored_rows()).eq(rows.ids.unsqueeze(1)).to(at::kFloat);  // [rank, tokens]
  // An embedding maps tokens to hidden values, and a head maps hidden values to tokens.
  if (table.transposed) return {.a = one_hot, .b = change.t().contiguous()};
  return {.a = change, .b = one_hot.t().contiguous()};
}

}  // namespace graft::model
