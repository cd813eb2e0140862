// GLM-4, which has a norm after each branch too, and its mixtures of experts, which follow DeepSeek-V3's.
#include "model/families/mixtures.h"

namespace graft::model::families {
namespace {

// RoPE rotates half of each head, and attention_bias leaves the output projection without one.
Config glm_shape(const Settings& given) {
  const Settings settings = with_defaults(given, {{"max_position_embeddings", 131072}, {"partial_rotary_factor", 0.5}});
  Config config = llama_shape(settings);
  config.attention.rope =
      read_rope(rope_parameters(settings, 10000), config.attention.heads.size, config.max_positions);
  lengthen_context(config);
  config.attention.qkv_bias = settings.get("attention_bias", false);
  return config;
}

}  // namespace

Config glm4(const Settings& given) {
  Config config = glm_shape(with_defaults(given, {{"num_key_value_heads", 2},
                                                  {"head_dim", 128},
                                                  {"rms_norm_eps", 1.5625e-7},
                                                  {"pad_token_id", 151329},
                                                  {"attention_bias", true}}));
  config.attention.rotates_adjacent_pairs = true;
  config.mlp.in = {"mlp.gate_up_proj"};
  config.names.attention_output_norm = "post_self_attn_layernorm";
  config.names.mlp_output_norm = "post_mlp_layernorm";
  config.exports = {{.name = "glm4", .takes_partial_rope = true}, VllmLora::kNone};
  return config;
}

// GLM-4.5 to 4.7.
Config glm4_moe(const Settings& given) {
  const Settings settings = with_defaults(given, {{"num_key_value_heads", 8},
                                                  {"rms_norm_eps", 1e-5},
                                                  {"num_experts", 128},
                                                  {"num_experts_per_tok", 8},
                                                  {"moe_intermediate_size", 1408},
                                                  {"first_k_dense_replace", 1},
                                                  {"norm_topk_prob", true}});
  Config config = glm_shape(settings);
  if (settings.get("use_qk_norm", false)) add_head_norms(config);
  add_deepseek_experts(settings, config);
  adapt_experts_as_modules(config);
  read_grouped_routing(settings, config);
  use_sigmoid_routing(config);
  LlamaCppGraph& graph = config.exports.llama_cpp;
  graph.name = "glm4moe";
  graph.takes_partial_rope = true;
  graph.mlp_norm = "post_attention_norm";
  return config;
}

// GLM-4.7-Flash, which is DeepSeek-V3 with other defaults, and a list of its dense blocks.
Config glm4_moe_lite(const Settings& given) {
  const Settings settings = with_defaults(given, {{"max_position_embeddings", 202752},
                                                  {"rms_norm_eps", 1e-5},
                                                  {"q_lora_rank", 768},
                                                  {"qk_nope_head_dim", 192},
                                                  {"v_head_dim", 256},
                                                  {"num_experts", 64},
                                                  {"num_experts_per_tok", 4},
                                                  {"moe_intermediate_size", 1536},
                                                  {"n_group", 1},
                                                  {"topk_group", 1},
                                                  {"routed_scaling_factor", 1.8}});
  Config config = deepseek_v3(settings);
  const Json types = settings.json().value("mlp_layer_types", Json());
  const auto is_known = [](const Json& each) { return each == "dense" || each == "sparse"; };
  settings.require(types.is_null() ||
                       (types.is_array() && std::ssize(types) == config.blocks && std::ranges::all_of(types, is_known)),
                   "mlp_layer_types", "dense or sparse for each layer");
  keep_dense(config, [&](int64_t block) { return types.is_null() ? block == 0 : types[block] == "dense"; });
  return config;
}

}  // namespace graft::model::families
