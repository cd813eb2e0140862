#include "model/merging.h"

#include <ATen/ops/constant_pad_nd.h>

#include "formats/safetensors.h"

namespace graft::model {
namespace {

// f32, [out, in] or if `transposed` [in, out], and never the weight's own memory.
Tensor merged_weight(const Projection& projection, bool transposed) {
  const at::NoGradGuard no_grad;
  const Tensor expanded = projection.weight.expanded();
  Tensor merged = transposed ? expanded.t() : expanded;
  merged =
      merged.is_alias_of(projection.weight.values) ? merged.clone(at::MemoryFormat::Contiguous) : merged.contiguous();
  formats::release_pages(projection.weight.values);
  if (!projection.adapter) return merged;
  const LowRank& adapter = *projection.adapter;
  const Tensor by_output = transposed ? merged.t() : merged;
  by_output.addmm_(adapter.b, adapter.a, /*beta=*/1, adapter.scale);
  if (adapter.dora) by_output.mul_(adapter.gain().unsqueeze(1));
  return merged;
}

class Merger {
 public:
  explicit Merger(MergedModel& model) : model_(model) {}

  void add_vector(const std::string& name, const Tensor& vector) {
    if (vector.defined()) model_.tensors.push_back({name, {vector.numel()}, [vector] { return data_of(vector); }});
  }

  void add_norm(const NormLayer& layer) {
    add_vector(layer.name + ".weight", layer.norm.gain);
    add_vector(layer.name + ".bias", layer.norm.bias);
  }

  void add_table(const Projection& table, const TokenRows& rows, int64_t count) {
    if (table.adapter && table.adapter->bias.defined()) refuse_bias(table);
    model_.tensors.push_back({table.name + ".weight", {count, model_.config.hidden}, [table, rows, count] {
                                Tensor merged = merged_weight(table, table.weight.transposed);
                                if (!rows.defined()) return merged;
                                merged = at::constant_pad_nd(merged, {0, 0, 0, count - merged.size(0)});
                                return merged.index_copy_(0, rows.ids, data_of(rows.values));
                              }});
  }

  void add_linear(const Linear& linear, bool biased) {
    const bool transposed = model_.config.transposed_weights;
    for (const Projection& part : linear.parts) {
      const int64_t out = part.weight.out;
      const int64_t in = part.weight.in;
      model_.tensors.push_back({part.name + ".weight",
                                {transposed ? in : out, transposed ? out : in},
                                [part, transposed] { return merged_weight(part, transposed); }});
      const Tensor bias = part.total_bias();
      if (!biased && bias.defined()) refuse_bias(part);
      if (biased) add_vector(part.name + ".bias", bias.defined() ? bias : at::zeros({out}, at::kFloat));
    }
  }

 private:
  [[noreturn]] void refuse_bias(const Projection& projection) const {
    throw InputError("the adapter's lora_bias can't be merged: {} has no bias in the {} architecture", projection.name,
                     model_.config.family);
  }

  MergedModel& model_;
};

// lora_bias needs a bias to merge into, which some families have as a setting.
void turn_on_biases(const Decoder& decoder, MergedModel& model) {
  Biases& biases = model.config.biases;
  const auto has_lora_bias = [](const Projection& part) { return part.adapter && part.adapter->bias.defined(); };
  for (const Stage& stage : decoder.stages) {
    if (std::ranges::none_of(stage.in.parts, has_lora_bias) && std::ranges::none_of(stage.out.parts, has_lora_bias))
      continue;
    if (stage.kind == Stage::Kind::kAttention && biases.attention_is_a_setting)
      model.config_json["attention_bias"] = biases.qkv = biases.attention_out = true;
    if (stage.kind == Stage::Kind::kMlp && biases.mlp_is_a_setting) model.config_json["mlp_bias"] = biases.mlp = true;
  }
}

}  // namespace

MergedModel merge(const Decoder& decoder, const fs::path& base_folder) {
  const at::NoGradGuard no_grad;
  const Vocabulary& vocabulary = decoder.vocabulary;
  MergedModel model{read_json(base_folder / "config.json"), decoder.config, decoder.stored_type};
  Config& config = model.config;
  config.prequantized = false;
  config.tied_head =
      config.tied_head && !vocabulary.embedding.adapter && !vocabulary.head.adapter && !vocabulary.head_rows.defined();
  model.config_json.erase("quantization_config");
  model.config_json["vocab_size"] = config.vocabulary;
  model.config_json["tie_word_embeddings"] = config.tied_head;
  turn_on_biases(decoder, model);

  Merger merger(model);
  merger.add_table(vocabulary.embedding, vocabulary.embedding_rows, config.vocabulary);
  if (decoder.positions) merger.add_table(*decoder.positions, {}, config.max_positions);
  for (const Stage& stage : decoder.stages) {
    merger.add_norm(stage.norm);
    for (const std::optional<NormLayer>& layer : {stage.query_norm, stage.key_norm, stage.output_norm}) {
      if (layer) merger.add_norm(*layer);
    }
    const bool attention = stage.kind == Stage::Kind::kAttention;
    merger.add_linear(stage.in, attention ? config.biases.qkv : config.biases.mlp);
    merger.add_linear(stage.out, attention ? config.biases.attention_out : config.biases.mlp);
    for (int64_t index = 0; index < std::ssize(stage.experts.each); ++index) {
      const Expert expert = stage.experts.adapted(index);
      merger.add_linear(expert.in, false);
      merger.add_linear(expert.out, false);
    }
  }
  merger.add_norm(decoder.final_norm);
  if (!config.tied_head)
    merger.add_table(vocabulary.head_in_use(decoder.config), vocabulary.head_rows_in_use(decoder.config),
                     config.vocabulary);
  return model;
}

LowRank rows_as_low_rank(const Projection& table, const TokenRows& rows) {
  const Tensor& values = table.weight.values;  // [tokens, hidden]
  const Tensor change = data_of(rows.values) - values.index_select(0, rows.ids).to(at::kFloat);
  const Tensor one_hot = at::arange(values.size(0)).eq(rows.ids.unsqueeze(1)).to(at::kFloat);  // [rank, tokens]
  // An embedding maps tokens to hidden values, and a head maps hidden values to tokens.
  if (table.weight.transposed) return {.a = one_hot, .b = change.t().contiguous()};
  return {.a = change, .b = one_hot.t().contiguous()};
}

}  // namespace graft::model
