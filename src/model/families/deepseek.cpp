// DeepSeek-V2 and V3. They have latent attention, and after some dense blocks, many small experts and a shared one.
#include "model/families/mixtures.h"

namespace graft::model::families {

void add_latent_attention(const Settings& settings, Config& config) {
  LatentAttentionConfig latent{.query_rank = settings.size("q_lora_rank", 0),
                               .rank = settings.size("kv_lora_rank"),
                               .plain_size = settings.size("qk_nope_head_dim"),
                               .rotary_size = settings.size("qk_rope_head_dim"),
                               .value_size = settings.size("v_head_dim"),
                               .norm = {.epsilon = 1e-6},  // These two norms ignore rms_norm_eps.
                               .query_down = "self_attn.q_a_proj",
                               .query_norm = "self_attn.q_a_layernorm",
                               .query_up = settings.has("q_lora_rank") ? "self_attn.q_b_proj" : "self_attn.q_proj",
                               .down = "self_attn.kv_a_proj_with_mqa",
                               .latent_norm = "self_attn.kv_a_layernorm",
                               .up = "self_attn.kv_b_proj"};
  AttentionConfig& attention = config.attention;
  settings.require(attention.heads.key_value == attention.heads.query, "num_key_value_heads",
                   "equal to num_attention_heads");
  attention.heads.size = latent.plain_size + latent.rotary_size;
  attention.rotates_adjacent_pairs = settings.get("rope_interleave", true);
  read_attention_bias(settings, config);

  const Settings given = rope_parameters(settings, 10000);
  Json of_rotary_part = given.json();
  of_rotary_part["partial_rotary_factor"] = 1;
  attention.rope = read_rope({std::move(of_rotary_part), given.place()}, latent.rotary_size, config.max_positions);
  lengthen_context(config);
  const bool is_scaled = given.get<std::string>("rope_type") != "default";
  const double gain = is_scaled ? yarn_gain(given.get("factor", 1.0), given.get("mscale_all_dim", 0.0)) : 1;
  attention.scale = inverse_root(attention.heads.size) * gain * gain;
  config.latent_attention = std::move(latent);
}

void add_deepseek_experts(const Settings& settings, Config& config) {
  add_experts(settings, config, "mlp.", "moe_intermediate_size");
  add_shared_expert(config, "mlp.shared_experts",
                    config.mixture.expert.intermediate * settings.size("n_shared_experts", 1));
  keep_dense(config,
             [first = settings.get<int64_t>("first_k_dense_replace", 0)](int64_t block) { return block < first; });
  // The layers after the last predict further tokens, for speculative decoding.
  const auto further = std::clamp<int64_t>(settings.get<int64_t>("num_nextn_predict_layers", 1), 0, config.blocks);
  for (int64_t block = config.blocks; block < config.blocks + further; ++block)
    config.names.carried.push_back(fmt::format("{}.{}.", config.names.blocks, block));
  config.exports = {{.name = "deepseek2",
                     .takes_routing = true,
                     .takes_dense_blocks = true,
                     .fused_mlp = LlamaCppGraph::FusedMlp::kSplits},
                    VllmLora::kNone};
}

Config deepseek_v2(const Settings& given) {
  Json json = with_defaults(given, {{"kv_lora_rank", 512},
                                    {"q_lora_rank", 1536},
                                    {"qk_nope_head_dim", 128},
                                    {"qk_rope_head_dim", 64},
                                    {"v_head_dim", 128},
                                    {"num_experts", 64},
                                    {"n_shared_experts", 2},
                                    {"moe_intermediate_size", 1407}})
                  .json();
  json["rope_interleave"] = true;
  const Settings settings(std::move(json), given.place());
  if (settings.get("mlp_bias", false)) settings.refuse("mlp_bias");
  if (settings.get("norm_topk_prob", false))
    settings.refuse("norm_topk_prob", "transformers reads it for DeepSeek-V2 but never applies it");
  Config config = llama_shape(settings);
  add_latent_attention(settings, config);
  add_deepseek_experts(settings, config);
  adapt_experts_as_modules(config);
  RouterConfig& router = config.mixture.router;
  const auto method = settings.get<std::string>("topk_method", "greedy");
  if (method == "group_limited_greedy") {
    router.ranking_experts = 1;
    read_grouped_routing(settings, config);
  } else if (method == "greedy") {
    router.normalizes = false;
    router.scale = settings.get("routed_scaling_factor", 1.0);
  } else {
    settings.refuse("topk_method", "greedy and group_limited_greedy are");
  }
  return config;
}

Config deepseek_v3(const Settings& given) {
  const Settings settings = with_defaults(given, {{"max_position_embeddings", 4096},
                                                  {"kv_lora_rank", 512},
                                                  {"q_lora_rank", 1536},
                                                  {"qk_nope_head_dim", 128},
                                                  {"qk_rope_head_dim", 64},
                                                  {"v_head_dim", 128},
                                                  {"num_experts", 256},
                                                  {"num_experts_per_tok", 8},
                                                  {"moe_intermediate_size", 2048},
                                                  {"first_k_dense_replace", 3},
                                                  {"n_group", 8},
                                                  {"topk_group", 4},
                                                  {"norm_topk_prob", true},
                                                  {"routed_scaling_factor", 2.5}});
  Config config = llama_shape(settings);
  add_latent_attention(settings, config);
  add_deepseek_experts(settings, config);
  adapt_experts_as_modules(config);
  read_grouped_routing(settings, config);
  use_sigmoid_routing(config);
  return config;
}

}  // namespace graft::model::families
