// The settings of each kind of layer. Their module names follow a block's prefix, such as "model.layers.3.", and an
// empty name means that there is no such module.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/recurrent.h"
#include "kernels/types.h"
#include "model/rope.h"

namespace graft::model {

struct NormStyle {
  kernels::NormKind kind = kernels::NormKind::kRms;  // LayerNorm has a bias too.
  double epsilon = 0;
  bool counts_from_one = false;  // The gain is 1 + the stored weight, as in Gemma.
};

struct AttentionConfig {
  // A block that borrows has no keys and values of its own. It attends to those of the earlier block that lends them
  // under the same name.
  enum class Sharing { kNone, kLends, kBorrows };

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
  bool normalizes_values = false;  // Each head of V gets an RMSNorm without a gain.
  bool values_from_keys = false;   // There is no module for V, which is K before its norm and RoPE.
  Sharing sharing = Sharing::kNone;
  std::string shared_name;
  bool qkv_bias = false;
  bool out_bias = false;
  std::string bias_setting;  // The key of config.json that turns both biases on, if the family has one.

  std::vector<std::string> qkv;  // A module for each projection that there is, or one that holds all three.
  std::string out;
  std::string query_norm, key_norm;  // These normalise each head, before RoPE.
};

// See layers/delta_rule.h.
struct DeltaRuleConfig {
  kernels::DeltaHeads heads;
  int64_t taps = 0;  // The length of the convolution.

  std::string qkv, gate, beta, step, out, norm;
  std::string convolution, log_rate, step_bias;  // These three are the names of tensors, not of modules.
};

// See layers/short_convolution.h.
struct ShortConvolutionConfig {
  int64_t taps = 0;

  std::string in, out;
  std::string convolution;  // This is the name of a tensor, not of a module.
};

// See layers/per_layer_inputs.h.
struct PerLayerInputConfig {
  int64_t width = 0;  // The number of values that each block gets for a token.
  int64_t vocabulary = 0;

  std::string table, projection, projection_norm;  // These three follow the body's prefix, not a block's.
  std::string gate, out, output_norm;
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
  int64_t experts = 0;     // 0 means that the MLP is dense.
  int64_t chosen = 0;      // The number of experts that each token goes to.
  bool normalizes = true;  // Whether the chosen experts' probabilities are scaled to sum to 1.
  double balancing_weight = 0;
  bool balances = false;  // Whether training adds the auxiliary load-balancing loss.

  // For some families, PEFT takes all-linear and the names of an MLP's modules to mean the router and the stacked
  // experts too. For the others, only their own names reach them.
  bool adapted_as_modules = true;

  std::string router, experts_name;
  // An expert that every token goes to, with the weight sigmoid(shared_gate(x)). Its names follow the block's prefix.
  std::optional<MlpConfig> shared;
  std::string shared_gate;
};

}  // namespace graft::model
