// Llama, and IBM's Granite, which is Llama with four multipliers.
#include "model/families/common.h"

namespace graft::model::families {

Config llama(const Settings& settings) {
  Config config = llama_shape(settings);
  add_rope(settings, config);
  read_attention_bias(settings, config);
  config.mlp.bias_setting = "mlp_bias";
  config.mlp.bias = settings.get(config.mlp.bias_setting, false);
  config.exports = {{.name = "llama", .rotates_adjacent_pairs = true, .takes_rope_tables = true, .takes_biases = true},
                    VllmLora::kBlocksAndTables};
  return config;
}

Config granite(const Settings& settings) {
  Config config = llama(settings);
  config.attention.scale = settings.get("attention_multiplier", 1.0);
  config.embedding_scale = settings.get("embedding_multiplier", 1.0);
  config.residual_scale = settings.get("residual_multiplier", 1.0);
  config.logit_scale = 1 / settings.get("logits_scaling", 1.0);
  settings.require(std::isfinite(config.logit_scale), "logits_scaling", "other than 0");
  config.exports.llama_cpp.name = "granite";
  return config;
}

}  // namespace graft::model::families
