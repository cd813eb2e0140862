// Meta's Muse Glimmer. It has Gemma 2's four norms, a gate on its attention, and no RoPE in the blocks that see the
// whole row.
#include "model/families/multimodal.h"

namespace graft::model::families {

Config muse_glimmer(const Settings& outer) {
  const Settings settings =
      with_defaults(text_settings(outer, /*usually_tied=*/false), {{"num_key_value_heads", 2},
                                                                   {"head_dim", 128},
                                                                   {"max_position_embeddings", 131072},
                                                                   {"rms_norm_eps", 1e-5},
                                                                   {"sliding_window", 2048}});
  Config config = llama_shape(settings, "hidden_activation");
  add_rope(settings, config);
  read_attention_bias(settings, config);
  const auto is_full = [blocks = config.blocks](int64_t block) { return (blocks - 1 - block) % 4 == 0; };
  read_windows(settings, config, settings.size("sliding_window", 0), std::not_fn(is_full));
  // transformers looks only at whether each of these is 0.
  const Json bases = settings.json().value("layer_rope_theta", Json());
  const auto is_known = [base = rope_parameters(settings, 10000).get<double>("rope_theta")](const Json& each) {
    return each == 0 || each == base;
  };
  settings.require(bases.is_null() ||
                       (bases.is_array() && std::ssize(bases) == config.blocks && std::ranges::all_of(bases, is_known)),
                   "layer_rope_theta", "0 or rope_theta for each layer");
  config.vary_attention = [bases, is_full](int64_t block, AttentionConfig& own) {
    if (bases.is_null() ? is_full(block) : bases[block] == 0) own.rope.reset();
  };
  config.attention.normalizes_queries_and_keys = true;
  config.attention.scale *= settings.get("qk_scale_factor", 3.87);
  config.attention.gate = "self_attn.gate_proj";

  config.final_norm = config.norm;
  config.norm.counts_from_one = true;
  config.output_norm = NormStyle{.epsilon = settings.get("post_norm_eps", 1e-8), .counts_from_one = true};
  config.normalizes_embedding = true;
  config.logit_scale = settings.get("output_multiplier", 0.19611613513818404);
  config.logit_cap = std::abs(settings.get("final_logit_softcapping", 20.0));
  config.names.attention_output_norm = "post_attention_layernorm";
  config.names.mlp_norm = "pre_feedforward_layernorm";
  config.names.mlp_output_norm = "post_feedforward_layernorm";
  config.names.unadaptable = {".embed_tokens"};  // PEFT would add the update after the embedding's norm.
  config.exports.vllm = VllmLora::kNone;
  nest_text_tower(config, {"model.language_model.",
                           "lm_head",
                           {"model.vision_tower.", "model.vision_adapter.", "model.vision_projection."}});
  return config;
}

}  // namespace graft::model::families
