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

// Which mixers a block has. It mixes tokens with the first two and then channels with the last two. If it has both of a
// pair, they run side by side.
struct BlockParts {
  bool attention = true;
  bool recurrent = false;  // The delta rule, Mamba-2 or a short convolution.
  bool mlp = true;
  bool experts = false;
};

// How a checkpoint stores its weights, if it quantises them.
struct StoredQuantization {
  std::string
      name;  // "NF4", "FP4", "FP8", "MXFP4" or a GGUF file's type, such as "Q4_K_M". It is empty if there is none.
  enum class Method { kNone, kBitsAndBytes, kFp8, kMxfp4, kGguf } method = Method::kNone;
  std::array<int64_t, 2> fp8_block = {128, 128};  // The rows and columns that share a scale.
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
  std::optional<NormStyle> output_norm, final_norm;  // Where these are empty, `norm` applies.
  ModuleNames names;

  // Adds one block's stages to the decoder. Most families use load_transformer_block, which reads the fields below.
  std::function<void(BlockLoader& block)> load_block;
  std::vector<BlockParts> parts;  // One for each block.
  // Where the blocks differ, these two have the largest sizes, and attention_of and mlp_of give a block's own.
  AttentionConfig attention;
  MlpConfig mlp;
  std::vector<int64_t> windows;                                             // One for each block.
  std::function<void(int64_t block, AttentionConfig& own)> vary_attention;  // These two may be empty.
  std::function<void(int64_t block, MlpConfig& own)> vary_mlp;
  MixtureConfig mixture;
  std::optional<LatentAttentionConfig> latent_attention;  // If this is set, every block's attention is latent.
  std::optional<MambaConfig> mamba;
  std::optional<DeltaRuleConfig> delta_rule;
  std::optional<ShortConvolutionConfig> short_convolution;
  std::optional<PerLayerInputConfig> per_layer_inputs;

  double embedding_scale = 1;
  bool normalizes_embedding = false;  // Each token's embedding gets an RMSNorm without a gain.
  double residual_scale = 1;          // This multiplies each stage's output.
  double logit_scale = 1;
  double logit_cap = 0;  // A logit x becomes cap * tanh(x / cap). 0 means no cap.

  bool tied_head = false;
  bool transposed_weights = false;  // The blocks' weights are stored as [in, out].
  bool is_multimodal = false;       // The model is the text tower of a larger one.
  StoredQuantization quantization;
  DropoutRates dropout;
  ExportSupport exports;

  // Such a model has a table of max_positions rows in place of RoPE, and can't run a longer row.
  bool has_learned_positions() const { return !names.positions.empty(); }
  // With longrope, a token's angles depend on the length of its whole row.
  bool rope_depends_on_length() const { return attention.rope && attention.rope->depends_on_length(); }

  bool is_quantized() const { return quantization.method != StoredQuantization::Method::kNone; }
  bool is_bitsandbytes() const { return quantization.method == StoredQuantization::Method::kBitsAndBytes; }
  bool is_quantized_gguf() const { return quantization.method == StoredQuantization::Method::kGguf; }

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
