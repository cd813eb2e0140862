// Ai2's Olmo 3. It has norms only after the branches, and normalises its queries and its keys across all their heads.
#include "model/families/common.h"

namespace graft::model::families {

Config olmo3(const Settings& given) {
  const Settings settings = with_defaults(
      given, {{"rms_norm_eps", 1e-5}, {"pad_token_id", 1}, {"sliding_window", 4096}, {"rope_theta", 5e5}});
  Config config = llama_shape(settings);
  read_attention_bias(settings, config);
  add_head_norms(config);
  config.attention.norms_span_heads = true;
  read_windows(settings, config, settings.size("sliding_window", 0), [](int64_t block) { return block % 4 != 3; });
  const auto base = settings.get("rope_theta", 5e5);
  add_ropes_by_layer_type(settings, config, base, base);
  lengthen_context(config);
  ModuleNames& names = config.names;
  names.attention_norm = names.mlp_norm = "";
  names.attention_output_norm = "post_attention_layernorm";
  names.mlp_output_norm = "post_feedforward_layernorm";
  config.exports = {{.name = "olmo2", .takes_head_size = false, .takes_windows = true, .needs_own_head = true},
                    VllmLora::kNone};
  return config;
}

}  // namespace graft::model::families
