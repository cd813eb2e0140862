// Gemma 2 and 3. They have a norm after each branch too, and most of their blocks have a sliding window.
#include "model/families/multimodal.h"

namespace graft::model::families {

Config gemma_shape(const Settings& given, int64_t period) {
  const Settings settings = with_defaults(given, {{"num_key_value_heads", 4},
                                                  {"head_dim", 256},
                                                  {"hidden_activation", "gelu_pytorch_tanh"},
                                                  {"tie_word_embeddings", true},
                                                  {"pad_token_id", 0},
                                                  {"sliding_window", 4096}});
  if (settings.get("use_bidirectional_attention", false)) settings.refuse("use_bidirectional_attention");
  Config config = llama_shape(settings, "hidden_activation");
  read_attention_bias(settings, config);
  read_windows(settings, config, settings.size("sliding_window", 0),
               [&](int64_t block) { return (block + 1) % period != 0; });
  config.norm.counts_from_one = true;
  config.attention.scale = inverse_root(settings.size("query_pre_attn_scalar", 256));
  config.embedding_scale = std::sqrt(static_cast<double>(config.hidden));
  config.logit_cap = std::abs(settings.get("final_logit_softcapping", 0.0));
  config.names.attention_output_norm = "post_attention_layernorm";
  config.names.mlp_norm = "pre_feedforward_layernorm";
  config.names.mlp_output_norm = "post_feedforward_layernorm";
  config.exports.llama_cpp = {.nonlinearity = kernels::Nonlinearity::kGeluTanh, .takes_windows = true};
  return config;
}

Config gemma2(const Settings& given) {
  const Settings settings = with_defaults(
      given, {{"max_position_embeddings", 8192}, {"attn_logit_softcapping", 50}, {"final_logit_softcapping", 30}});
  Config config = gemma_shape(settings, 2);
  add_rope(settings, config);
  config.attention.score_cap = std::abs(settings.get("attn_logit_softcapping", 0.0));
  config.exports.llama_cpp.name = "gemma2";
  config.exports.llama_cpp.blocks_of_27b = 46;
  return config;
}

// Its max_position_embeddings already includes its RoPE's factor.
Config gemma3_text(const Settings& given) {
  const Settings settings = with_defaults(given, {{"max_position_embeddings", 131072}});
  if (settings.has("attn_logit_softcapping"))
    settings.refuse("attn_logit_softcapping", "transformers reads it for Gemma 3 but never applies it");
  Config config = gemma_shape(settings, settings.size("sliding_window_pattern", 6));
  add_head_norms(config);
  add_ropes_by_layer_type(settings, config, settings.get("rope_theta", 1e6), settings.get("rope_local_base_freq", 1e4));
  config.exports.llama_cpp.name = "gemma3";
  config.exports.llama_cpp.blocks_of_27b = 62;
  return config;
}

// Gemma 3 from 4B up. Its published configs leave most of the text model's settings at their defaults.
Config gemma3(const Settings& settings) {
  const Json defaults = {{"vocab_size", 262208},
                         {"hidden_size", 2304},
                         {"intermediate_size", 9216},
                         {"num_hidden_layers", 26},
                         {"num_attention_heads", 8}};
  Config config = gemma3_text(with_defaults(text_settings(settings, /*usually_tied=*/true), defaults));
  config.logit_cap = 0;  // The multimodal class never caps its logits.
  nest_text_tower(config,
                  {"language_model.model.", "language_model.lm_head", {"vision_tower.", "multi_modal_projector."}});
  return config;
}

}  // namespace graft::model::families
