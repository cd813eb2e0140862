// Mistral, which is Llama with a sliding window, Mixtral, its mixture of experts, and their successors.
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
  const Settings settings =
      with_defaults(given, {{"rope_theta", 1e6}, {"rms_norm_eps", 1e-5}, {"sliding_window", nullptr}});
  for (const char* key : {"layer_types", "router_jitter_noise"}) {
    if (settings.has(key) && settings.json()[key] != 0) settings.refuse(key);
  }
  Config config = mistral(settings);
  config.mixture = read_mixture(settings, 8, 2);
  config.mixture.router = "block_sparse_moe.gate";
  config.mixture.experts_name = "block_sparse_moe.experts";
  config.mlp.in = {"w1", "w3"};
  config.mlp.out = "w2";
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

// Mistral Small 3.1 and later, and Ministral 3, as they are published: with a vision tower.
Config mistral3(const Settings& settings) {
  const Settings text = text_settings(settings, /*usually_tied=*/true);
  const auto type = text.get<std::string>("model_type", "mistral");
  if (type != "mistral" && type != "ministral3") text.refuse("model_type", "mistral and ministral3 are");
  Config config = type == "mistral" ? mistral(text) : ministral3(text);
  nest_text_tower(config,
                  {"language_model.model.", "language_model.lm_head", {"vision_tower.", "multi_modal_projector."}});
  return config;
}

}  // namespace graft::model::families
