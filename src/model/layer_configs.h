// The settings of each kind of layer. Their module names follow a block's prefix, such as "model.layers.3.", and an
// empty name means that there is no such module.
#pragma once

#include <limits>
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

// Falcon-H1 multiplies what enters and leaves each of its mixers by a constant.
struct Multipliers {
  double input = 1;
  double output = 1;
};

struct AttentionConfig {
  // A block that borrows has no keys and values of its own. It attends to those of the earlier block that lends them
  // under the same name.
  enum class Sharing { kNone, kLends, kBorrows };

  kernels::Heads heads;  // These count the whole model's heads, not a shard's.
  std::optional<Rope> rope;
  bool rotates_adjacent_pairs = false;  // RoPE pairs a head's values 2i and 2i + 1, not i and i + rope.size / 2.
  int64_t window = 0;                   // The number of keys that a token sees, its own included. 0 means all of them.
  double scale = 1;
  double key_scale = 1;                // This multiplies the scores too, but a GGUF file holds it in K's weights.
  double score_cap = 0;                // A score x becomes cap * tanh(x / cap). 0 means no cap.
  bool qkv_alternate_by_head = false;  // One module holds Q, K and V of head 0, then those of head 1, and so on.
  // The query projection is twice as tall: each head's query, then its gate. The head's output is multiplied by
  // sigmoid(gate).
  bool has_output_gate = false;
  // As in Llama 4, a query is multiplied by 1 + query_growth * ln(1 + floor(position / RoPE's original context)).
  double query_growth = 0;
  bool normalizes_queries_and_keys = false;  // Each head of Q and K gets an RMSNorm without a gain.
  bool normalizes_values = false;            // Each head of V does.
  bool values_from_keys = false;             // There is no module for V, which is K before its norm and RoPE.
  Sharing sharing = Sharing::kNone;
  std::string shared_name;
  bool qkv_bias = false;
  bool out_bias = false;
  std::string bias_setting;  // The key of config.json that turns both biases on, if the family has one.
  Multipliers multipliers;

  std::vector<std::string> qkv;  // A module for each projection that there is, or one that holds all three.
  std::string out;
  std::string query_norm, key_norm;  // These come before RoPE.
  bool norms_span_heads = false;     // Those two normalise all the heads together, and not each by itself.
  std::string gate;                  // A module of its own for the output gate.
  std::string sinks;                 // The name of a tensor: see ops::Attention.
};

// See mixers/latent_attention.h. The rest of its settings are an AttentionConfig's, whose heads are those of the
// queries, and whose `qkv` is unused.
struct LatentAttentionConfig {
  int64_t query_rank = 0;  // 0 means that the queries have one projection, `query_up`, and no latent.
  int64_t rank = 0;
  int64_t plain_size = 0;  // A query's or a key's head has this many values, and then the rotary ones.
  int64_t rotary_size = 0;
  int64_t value_size = 0;
  NormStyle norm;

  std::string query_down, query_norm, query_up;
  std::string down, latent_norm, up;
};

// See mixers/delta_rule.h.
struct DeltaRuleConfig {
  kernels::RecurrentHeads heads;
  int64_t taps = 0;  // The length of the convolution.

  std::string qkv, gate, beta, step, out, norm;
  std::string convolution, log_rate, step_bias;  // These three are the names of tensors, not of modules.
};

// See mixers/mamba.h.
struct MambaConfig {
  kernels::RecurrentHeads heads;
  int64_t taps = 0;
  int64_t norm_groups = 0;        // The gated norm takes each of this many parts by itself. 0 means no norm.
  bool gates_after_norm = false;  // Otherwise the gate comes before it.
  double least_step = 0;
  double most_step = std::numeric_limits<double>::infinity();
  bool in_bias = false;
  bool convolution_bias = false;
  bool out_bias = false;
  Multipliers multipliers;
  std::vector<double> section_scales;  // If there are any, they multiply z, x, B, C and the steps.

  std::string prefix;  // Such as "mamba.". Every family has the same names after it.

  // The outputs of the input projection: z, x, B, C and the steps.
  std::vector<int64_t> sections() const {
    return {heads.value_width(), heads.value_width(), heads.key_width(), heads.key_width(), heads.value};
  }
};

// See mixers/short_convolution.h.
struct ShortConvolutionConfig {
  int64_t taps = 0;

  std::string in, out;
  std::string convolution;  // This is the name of a tensor, not of a module.
};

// See mixers/per_layer_inputs.h.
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
  double gate_scale = 1;     // This multiplies the gate before the nonlinearity.
  double output_scale = 1;
  bool transposed = false;  // Its weights are stored as [in, out].

  std::vector<std::string> in;  // Gate and up, or one module.
  std::string out;
};

// See mixers/router.h.
struct RouterConfig {
  enum class Scores { kSoftmax, kSigmoid };

  Scores scores = Scores::kSoftmax;
  int64_t groups = 1;
  int64_t chosen_groups = 1;
  int64_t ranking_experts = 2;  // A group is ranked by the sum of this many of its best scores.
  bool normalizes = true;       // Whether the chosen experts' scores are divided by their sum + epsilon.
  double epsilon = 0;
  double scale = 1;
  bool bias = false;
  bool is_module = false;  // transformers holds it as a linear module, and not as a bare parameter.

  std::string name;
  std::string choice_bias, input_gain, expert_scales;  // These three are the names of tensors, not of modules.
};

// How a checkpoint holds one layer of all the experts in one tensor, [experts, out, in] or transposed.
struct ExpertStacks {
  std::string in, out;
  bool are_the_only_layout = false;  // transformers doesn't read this family's experts from tensors of their own.
};

struct MixtureConfig {
  int64_t experts = 0;  // 0 means that there is no mixture.
  int64_t chosen = 0;   // The number of experts that each token goes to.
  double balancing_weight = 0;
  bool balances = false;  // Whether training adds the auxiliary load-balancing loss.

  // For some families, PEFT takes all-linear and the names of an MLP's modules to mean the router and the stacked
  // experts too. For the others, only their own names reach them.
  bool adapted_as_modules = false;

  RouterConfig router;
  std::string experts_name;
  MlpConfig expert;  // Its names follow "<experts_name>.<index>.".
  ExpertStacks stacks;
  // An expert that every token goes to. With a gate, its weight is sigmoid(shared_gate(x)), and otherwise 1.
  std::optional<MlpConfig> shared;
  std::string shared_gate;
  // Gemma 4 has experts beside an MLP. Each of the two has a norm before it and a norm after it.
  std::string input_norm, output_norm, mlp_output_norm;
};

}  // namespace graft::model
