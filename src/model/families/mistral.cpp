// Mistral, which is Llama with a sliding window, Mixtral, its mixture of experts, and their successors.
#include "model/families/mixtures.h"
#include "model/families/multimodal.h"

namespace graft::model::families {

Config mistral(const Settings& given) {
  const Settings settings =
      with_defaults(given, {{"num_key_value_heads", 8}, {"max_position_embeddings", 131072}, {"sliding_window", 4096}});
  Config config = llama_shape(settings);
  add_rope(settings, config);
  // With layer_types, transformers' AutoConfig takes the model for Ministral.
  read_windows(settings, config, settings.size("sliding_window", 0), [](int64_t) { return true; });
  config.exports = {{.name = "llama", .rotates_adjacent_pairs = true, .takes_rope_tables = true, .takes_biases = true},
                    VllmLora::kBlocksAndTables};
  return config;
}

Config mixtral(const Settings& given) {
  const Settings settings = with_defaults(given, {{"rope_theta", 1e6},
                                                  {"rms_norm_eps", 1e-5},
                                                  {"sliding_window", nullptr},
                                                  {"num_experts", 8},
                                                  {"num_experts_per_tok", 2}});
  for (const char* key : {"layer_types", "router_jitter_noise"}) {
    if (settings.has(key) && settings.json()[key] != 0) settings.refuse(key);
  }
  Config config = mistral(settings);
  add_experts(settings, config, "block_sparse_moe.", "intermediate_size");
  read_load_balancing(settings, config);
  config.mixture.adapted_as_modules = true;
  config.mixture.expert.in = {"w1", "w3"};
  config.mixture.expert.out = "w2";
  config.names.loaded_parts = {{".block_sparse_moe.", ".mlp."}};
  return config;
}

// Ministral 3 is Mistral with YaRN, and with queries that grow beyond the original context.
Config ministral3(const Settings& given) {
  Json defaults = {{"vocab_size", 131072},
                   {"head_dim", 128},
                   {"max_position_embeddings", 262144},
                   {"rms_norm_eps", 1e-5},
                   {"sliding_window", nullptr}};
  const Settings settings = with_defaults(given, std::move(defaults));
  if (settings.has("layer_types")) settings.refuse("layer_types", "transformers ignores it for Ministral 3");
  Config config = mistral(settings);
  config.attention.query_growth = rope_parameters(settings, 10000).get<double>("llama_4_scaling_beta");
  config.exports.llama_cpp.name = "mistral3";
  return config;
}

// Mistral Small 4 has DeepSeek's attention and experts, with a softmax router and Ministral 3's growing queries.
Config mistral4(const Settings& given) {
  Json defaults = {{"max_position_embeddings", 1048576},
                   {"pad_token_id", 11},
                   {"kv_lora_rank", 256},
                   {"q_lora_rank", 1024},
                   {"qk_nope_head_dim", 64},
                   {"qk_rope_head_dim", 64},
                   {"v_head_dim", 128},
                   {"num_experts", 128},
                   {"num_experts_per_tok", 4},
                   {"moe_intermediate_size", 2048},
                   {"norm_topk_prob", true}};
  defaults["rope_parameters"] = {
      {"rope_type", "yarn"}, {"factor", 128},       {"original_max_position_embeddings", 8192},
      {"mscale", 1},         {"mscale_all_dim", 1}, {"llama_4_scaling_beta", 0.1}};
  const Settings settings = with_defaults(given, std::move(defaults));
  Config config = llama_shape(settings);
  add_latent_attention(settings, config);
  config.attention.query_growth = rope_parameters(settings, 10000).get<double>("llama_4_scaling_beta");
  add_deepseek_experts(settings, config);
  read_grouped_routing(settings, config);
  keep_in_stacks(config);
  config.names.carried.clear();
  config.exports.llama_cpp.name = "mistral4";
  return config;
}

// Mistral Small 3.1 and later, and Ministral 3, as they are published: with a vision tower.
Config mistral3(const Settings& settings) {
  const Settings text = text_settings(settings, /*usually_tied=*/true);
  const auto type = text.get<std::string>("model_type", "mistral");
  if (type != "mistral" && type != "ministral3" && type != "mistral4")
    text.refuse("model_type", "mistral, ministral3 and mistral4 are");
  Config config = type == "mistral" ? mistral(text) : type == "ministral3" ? ministral3(text) : mistral4(text);
  nest_text_tower(config,
                  {"language_model.model.", "language_model.lm_head", {"vision_tower.", "multi_modal_projector."}});
  return config;
}

}  // namespace graft::model::families
