// What a model's config.json says, in Graft's terms. Each file of families/ fills one in.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "model/export_support.h"
#include "model/layer_configs.h"
#include "model/module_names.h"

namespace graft::model {

struct DropoutRates {
  float embedding = 0;
  float hidden = 0;  // This applies to each stage's output, before it joins the residual stream.
  float attention = 0;
};

class BlockLoader;

struct Config {
  Json json;           // config.json as it was read.
  std::string place;   // Where it was read from, for messages.
  std::string family;  // Its model_type.

  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t blocks = 0;
  int64_t max_positions = 0;   // The context length, with the factor of a linear or YaRN RoPE applied.
  int64_t padding_token = -1;  // As in transformers, this token's embedding takes no gradient from the input.
  NormStyle norm;
  ModuleNames names;

  // Adds one block's stages to the decoder. Most families use load_transformer_block, which reads the fields below.
  std::function<void(BlockLoader& block)> load_block;
  // Where the blocks differ, these two have the largest sizes, and attention_of and mlp_of give a block's own.
  AttentionConfig attention;
  MlpConfig mlp;
  std::vector<int64_t> windows;                                             // One for each block.
  std::function<void(int64_t block, AttentionConfig& own)> vary_attention;  // These two may be empty.
  std::function<void(int64_t block, MlpConfig& own)> vary_mlp;
  MixtureConfig mixture;
  std::vector<bool> recurrent;  // Whether each block has one of the next two in place of attention. It may be empty.
  std::optional<DeltaRuleConfig> delta_rule;
  std::optional<ShortConvolutionConfig> short_convolution;
  std::optional<PerLayerInputConfig> per_layer_inputs;

  double embedding_scale = 1;
  double residual_scale = 1;  // This multiplies each stage's output.
  double logit_scale = 1;
  double logit_cap = 0;  // A logit x becomes cap * tanh(x / cap). 0 means no cap.

  bool tied_head = false;
  bool transposed_weights = false;  // The blocks' weights are stored as [in, out].
  bool is_multimodal = false;       // The model is the text tower of a larger one.
  bool prequantized = false;        // bitsandbytes has stored the blocks' weights in 4 bits.
  DropoutRates dropout;
  ExportSupport exports;

  // Such a model has a table of max_positions rows in place of RoPE, and can't run a longer row.
  bool has_learned_positions() const { return !names.positions.empty(); }
  // With longrope, a token's angles depend on the length of its whole row.
  bool rope_depends_on_length() const { return attention.rope && attention.rope->depends_on_length(); }

  bool is_recurrent(int64_t block) const { return !recurrent.empty() && recurrent.at(block); }

  void check_vocabulary(int64_t tokens) const {
    if (tokens <= vocabulary || !per_layer_inputs) return;
    throw InputError(
        "{}: the vocabulary can't grow from {} to {} tokens, because {} has no rows for new ones; use tokens that the "
        "model has, such as those of its instruction-tuned version's chat template",
        place, vocabulary, tokens, per_layer_inputs->table);
  }

  // Returns `json` for unquantised weights, with some of the text model's settings changed.
  Json json_with(const Json& changes) const {
    Json changed = json;
    changed.erase("quantization_config");
    const bool is_nested = is_multimodal && json.contains("text_config") && json["text_config"].is_object();
    for (const auto& [key, value] : changes.items()) {
      if (is_nested) changed["text_config"][key] = value;
      // transformers reads the tying from the outer settings, and some models repeat the others there.
      if (!is_nested || key == "tie_word_embeddings" || json.contains(key)) changed[key] = value;
      // LFM2 has a second key for the tying, which overrides the first.
      if (key == "tie_word_embeddings" && json.contains("tie_embedding")) changed["tie_embedding"] = value;
    }
    return changed;
  }

  AttentionConfig attention_of(int64_t block) const {
    AttentionConfig own = attention;
    own.window = windows.at(block);
    if (vary_attention) vary_attention(block, own);
    return own;
  }
  MlpConfig mlp_of(int64_t block) const {
    MlpConfig own = mlp;
    if (vary_mlp) vary_mlp(block, own);
    return own;
  }
};

}  // namespace graft::model
