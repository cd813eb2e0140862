// Llama, and SmolLM3, which leaves RoPE out of some blocks.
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

Config smollm3(const Settings& given) {
  const Settings settings = with_defaults(given, {{"num_key_value_heads", 4},
                                                  {"max_position_embeddings", 32768},
                                                  {"rope_theta", 2e6},
                                                  {"pad_token_id", 128004},
                                                  {"tie_word_embeddings", true}});
  Config config = llama(settings);
  // Despite its name, no_rope_layers is 1 for the blocks that have RoPE.
  const Json listed = settings.json().value("no_rope_layers", Json());
  const auto is_flag = [](const Json& each) { return each == 0 || each == 1; };
  settings.require(listed.is_null() || (listed.is_array() && std::ssize(listed) >= config.blocks &&
                                        std::ranges::all_of(listed, is_flag)),
                   "no_rope_layers", "0 or 1 for each layer");
  const auto lacks_rope = [listed, period = settings.size("no_rope_layer_interval", 4)](int64_t block) {
    return listed.is_null() ? (block + 1) % period == 0 : listed[block] == 0;
  };
  config.vary_attention = [lacks_rope](int64_t block, AttentionConfig& own) {
    if (lacks_rope(block)) own.rope.reset();
  };
  read_windows(settings, config, settings.size("sliding_window", 0),
               [&](int64_t block) { return settings.get("use_sliding_window", false) && lacks_rope(block); });
  config.exports = {{.name = "smollm3", .rotates_adjacent_pairs = true, .rope_period = 4}, VllmLora::kNone};
  return config;
}

}  // namespace graft::model::families
