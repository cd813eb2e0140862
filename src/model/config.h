// A model family is a description of the one decoder.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/types.h"
#include "model/rope.h"

namespace graft::model {

// Module paths, as checkpoints have them. Those inside a block follow "<blocks>.<index>.". Empty if there is none.
struct ModuleNames {
  std::string body;  // The prefix that a checkpoint saved without its head lacks.
  std::string tokens, positions, blocks, final_norm, head;
  std::string attention_norm, attention_out, mlp_norm, mlp_out;
  std::vector<std::string> qkv;                        // Q, K and V, or one module that has all three.
  std::vector<std::string> mlp_in;                     // Gate and up, or one module.
  std::string query_norm, key_norm;                    // On each head, before RoPE.
  std::string attention_output_norm, mlp_output_norm;  // Before the residual sum.
  std::string router, experts;                         // mlp_in and mlp_out then follow "<experts>.<index>.".
};

struct DropoutRates {
  float embedding = 0;
  float hidden = 0;  // On each stage's output, before it joins the residual stream.
  float attention = 0;
};

// Which linear modules have a bias.
struct Biases {
  bool qkv = false;
  bool attention_out = false;
  bool mlp = false;
  bool attention_is_a_setting = false;  // config.json's attention_bias turns on the first two.
  bool mlp_is_a_setting = false;        // And mlp_bias the third.
};

struct Mixture {
  int64_t experts = 0;  // With none, the MLP is dense.
  int64_t chosen = 0;   // For each token.
  double balancing_weight = 0;
  bool balances = false;  // Whether training adds the auxiliary loss.
};

struct Config {
  std::string family;      // model_type
  int64_t vocabulary = 0;  // With an adapter's new tokens.
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t blocks = 0;
  int64_t max_positions = 0;   // The context length, with the factor of a linear or YaRN RoPE applied.
  int64_t padding_token = -1;  // Its embedding takes no gradient from the input, as in transformers.
  kernels::Heads heads;        // In a shard, its own.

  kernels::NormKind norm = kernels::NormKind::kRms;  // LayerNorm has a bias.
  double norm_epsilon = 0;
  bool gains_count_from_one = false;  // A norm's gain is 1 + its weight.
  kernels::Nonlinearity nonlinearity = kernels::Nonlinearity::kSilu;
  bool gated = false;
  Mixture mixture;

  std::optional<Rope> rope;         // Without it, positions are a learned table of max_positions rows.
  std::optional<Rope> window_rope;  // For the blocks that have a window, where it differs.
  std::vector<int64_t> windows;     // For each block, the keys that a token sees, its own included. 0 is all.
  double attention_scale = 1;
  bool attention_scale_falls_with_depth = false;  // Divided by the block's index + 1.
  bool qkv_alternate_by_head = false;             // Q, K and V of head 0, then those of head 1 ...

  double embedding_scale = 1;
  double residual_scale = 1;  // On each stage's output.
  double logit_scale = 1;
  double score_cap = 0;  // x becomes cap * tanh(x / cap). 0 is no cap.
  double logit_cap = 0;

  Biases biases;
  bool tied_head = false;
  bool transposed_weights = false;  // The blocks' weights are stored [in, out].
  bool prequantized = false;        // By bitsandbytes, to NF4.
  DropoutRates dropout;
  ModuleNames names;
};

// Reads a model folder's config.json. A setting that changes the mathematics and isn't implemented is refused by name.
Config read_config(const fs::path& folder);

}  // namespace graft::model
