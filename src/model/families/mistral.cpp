// Mistral, which is Llama with a sliding window, and Mixtral, its mixture of experts.
#include "model/families/common.h"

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
  config.mixture = {.experts = settings.size("num_local_experts", settings.size("num_experts", 8)),
                    .chosen = settings.size("num_experts_per_tok", 2),
                    .balancing_weight = settings.get("router_aux_loss_coef", 0.001),
                    .balances = settings.get("output_router_logits", false),
                    .router = "block_sparse_moe.gate",
                    .experts_name = "block_sparse_moe.experts"};
  settings.require(config.mixture.experts <= 4096,
                   settings.has("num_local_experts") ? "num_local_experts" : "num_experts", "at most 4096");
  settings.require(config.mixture.chosen <= config.mixture.experts, "num_experts_per_tok", "at most num_local_experts");
  config.mlp.in = {"w1", "w3"};
  config.mlp.out = "w2";
  config.names.renamed = {{".block_sparse_moe.", ".mlp."}};
  return config;
}

}  // namespace graft::model::families
