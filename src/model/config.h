// What a model's config.json says, in Graft's terms. Each file of families/ fills one in.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "kernels/types.h"
#include "model/export_support.h"
#include "model/rope.h"

namespace graft::model {

struct NormStyle {
  kernels::NormKind kind = kernels::NormKind::kRms;  // LayerNorm has a bias too.
  double epsilon = 0;
  bool counts_from_one = false;  // The gain is 1 + the stored weight, as in Gemma.
};

// The module names in the next three structs follow a block's prefix, such as "model.layers.3.". An empty name means
// that there is no such module.

struct AttentionConfig {
  kernels::Heads heads;  // These count the whole model's heads, not a shard's.
  std::optional<Rope> rope;
  int64_t window = 0;  // The number of keys that a token sees, its own included. 0 means all of them.
  double scale = 1;
  double score_cap = 0;                // A score x becomes cap * tanh(x / cap). 0 means no cap.
  bool qkv_alternate_by_head = false;  // One module holds Q, K and V of head 0, then those of head 1, and so on.
  bool qkv_bias = false;
  bool out_bias = false;
  std::string bias_setting;  // The key of config.json that turns both biases on, if the family has one.

  std::vector<std::string> qkv;  // Three modules, or one that holds all three projections.
  std::string out;
  std::string query_norm, key_norm;  // These normalise each head, before RoPE.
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
  // transformers renames some modules as it loads them, and PEFT goes by the new names. Each pair is a part of a path
  // on disk and what replaces it.
  std::vector<std::pair<std::string, std::string>> renamed;

  std::string loaded_name(std::string name) const {
    for (const auto& [stored, loaded] : renamed) {
      if (const size_t at = name.find(stored); at != std::string::npos) return name.replace(at, stored.size(), loaded);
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

  double embedding_scale = 1;
  double residual_scale = 1;  // This multiplies each stage's output.
  double logit_scale = 1;
  double logit_cap = 0;  // A logit x becomes cap * tanh(x / cap). 0 means no cap.

  bool tied_head = false;
  bool transposed_weights = false;  // The blocks' weights are stored as [in, out].
  bool prequantized = false;        // bitsandbytes has stored the blocks' weights in 4 bits.
  DropoutRates dropout;
  ExportSupport exports;

  // Such a model has a table of max_positions rows in place of RoPE, and can't run a longer row.
  bool has_learned_positions() const { return !names.positions.empty(); }
  // With longrope, a token's angles depend on the length of its whole row.
  bool rope_depends_on_length() const { return attention.rope && attention.rope->depends_on_length(); }

  AttentionConfig attention_of(int64_t block) const {
    AttentionConfig own = attention;
    own.window = windows.at(block);
    if (own.window > 0 && window_rope) own.rope = window_rope;
    if (attention_scale_falls_with_depth) own.scale /= static_cast<double>(block + 1);
    return own;
  }
};

}  // namespace graft::model
