// What a model's config.json says, in Graft's terms. Each file of families/ fills one in.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "kernels/recurrent.h"
#include "kernels/types.h"
#include "model/export_support.h"
#include "model/rope.h"

namespace graft::model {

struct NormStyle {
  kernels::NormKind kind = kernels::NormKind::kRms;  // LayerNorm has a bias too.
  double epsilon = 0;
  bool counts_from_one = false;  // The gain is 1 + the stored weight, as in Gemma.
};

// The module names in the next four structs follow a block's prefix, such as "model.layers.3.". An empty name means
// that there is no such module.

struct AttentionConfig {
  kernels::Heads heads;  // These count the whole model's heads, not a shard's.
  std::optional<Rope> rope;
  int64_t window = 0;  // The number of keys that a token sees, its own included. 0 means all of them.
  double scale = 1;
  double score_cap = 0;                // A score x becomes cap * tanh(x / cap). 0 means no cap.
  bool qkv_alternate_by_head = false;  // One module holds Q, K and V of head 0, then those of head 1, and so on.
  // The query projection is twice as tall: each head's query, then its gate. The head's output is multiplied by
  // sigmoid(gate).
  bool has_output_gate = false;
  // As in Llama 4, a query is multiplied by 1 + query_growth * ln(1 + floor(position / RoPE's original context)).
  double query_growth = 0;
  bool qkv_bias = false;
  bool out_bias = false;
  std::string bias_setting;  // The key of config.json that turns both biases on, if the family has one.

  std::vector<std::string> qkv;  // Three modules, or one that holds all three projections.
  std::string out;
  std::string query_norm, key_norm;  // These normalise each head, before RoPE.
};

// See layers/delta_rule.h.
struct DeltaRuleConfig {
  kernels::DeltaHeads heads;
  int64_t taps = 0;            // The length of the convolution.
  std::vector<bool> in_block;  // Whether each block has it, in place of attention.

  std::string qkv, gate, beta, step, out, norm;
  std::string convolution, log_rate, step_bias;  // These three are the names of tensors, not of modules.
};

struct MlpConfig {
  int64_t intermediate = 0;
  kernels::Nonlinearity nonlinearity = kernels::Nonlinearity::kSilu;
  bool gated = false;
  bool bias = false;
  std::string bias_setting;  // The key of config.json that turns the biases on, if the family has one.

  std::vector<std::string> in;  // Gate and up, or one module.
  std::string out;
};

// A mixture of experts. Each expert is an MlpConfig, whose names follow "<experts_name>.<index>.".
struct MixtureConfig {
  int64_t experts = 0;  // 0 means that the MLP is dense.
  int64_t chosen = 0;   // The number of experts that each token goes to.
  double balancing_weight = 0;
  bool balances = false;  // Whether training adds the auxiliary load-balancing loss.

  std::string router, experts_name;
};

// Module paths as the checkpoint has them. An empty name means that there is no such module.
struct ModuleNames {
  std::string body;  // A checkpoint that was saved without its head lacks this prefix.
  std::string tokens, positions, blocks, final_norm, head;
  // These follow a block's prefix. An output norm comes just before the residual sum.
  std::string attention_norm, attention_output_norm, mlp_norm, mlp_output_norm;
  // The prefixes of tensors that Graft doesn't use, but that the model's own class needs, such as a vision tower's.
  std::vector<std::string> carried;

  // Each of these pairs is some text and what replaces it, and the first that matches applies.
  using Renamings = std::vector<std::pair<std::string, std::string>>;
  // transformers renames some modules as it loads them, and PEFT goes by the new names.
  Renamings loaded_prefixes, loaded_parts;
  // These take the prefixes of a loaded model, or of a checkpoint that was saved in another layout, back to the usual.
  Renamings stored_prefixes;

  std::string loaded_name(const std::string& stored) const {
    std::string name = with_prefix_replaced(stored, loaded_prefixes);
    for (const auto& [part, loaded] : loaded_parts) {
      if (const size_t at = name.find(part); at != std::string::npos) return name.replace(at, part.size(), loaded);
    }
    return name;
  }
  std::string with_stored_prefix(const std::string& name) const { return with_prefix_replaced(name, stored_prefixes); }
  bool is_carried(const std::string& stored) const {
    return std::ranges::any_of(carried, [&](const std::string& prefix) { return stored.starts_with(prefix); });
  }

 private:
  static std::string with_prefix_replaced(std::string name, const Renamings& renamings) {
    for (const auto& [prefix, replacement] : renamings) {
      if (name.starts_with(prefix)) return name.replace(0, prefix.size(), replacement);
    }
    return name;
  }
};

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
  AttentionConfig attention;                      // attention_of adjusts it for each block.
  std::vector<int64_t> windows;                   // One for each block.
  std::optional<Rope> window_rope;                // For the blocks that have a window, where their RoPE differs.
  bool attention_scale_falls_with_depth = false;  // The scale is divided by the block's index + 1.
  MlpConfig mlp;
  MixtureConfig mixture;
  std::optional<DeltaRuleConfig> delta_rule;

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

  bool is_recurrent(int64_t block) const { return delta_rule && delta_rule->in_block.at(block); }

  // Returns `json` for unquantised weights, with some of the text model's settings changed.
  Json json_with(const Json& changes) const {
    Json changed = json;
    changed.erase("quantization_config");
    const bool is_nested = is_multimodal && json.contains("text_config") && json["text_config"].is_object();
    for (const auto& [key, value] : changes.items()) {
      if (is_nested) changed["text_config"][key] = value;
      // transformers reads the tying from the outer settings, and some models repeat the others there.
      if (!is_nested || key == "tie_word_embeddings" || json.contains(key)) changed[key] = value;
    }
    return changed;
  }

  AttentionConfig attention_of(int64_t block) const {
    AttentionConfig own = attention;
    own.window = windows.at(block);
    if (own.window > 0 && window_rope) own.rope = window_rope;
    if (attention_scale_falls_with_depth) own.scale /= static_cast<double>(block + 1);
    return own;
  }
};

}  // namespace graft::model
