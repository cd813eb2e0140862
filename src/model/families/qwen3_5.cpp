// Qwen3.5 and its successors. Most blocks have the gated delta rule, and every fourth has attention with a gated
// output.
#include "model/families/mixtures.h"
#include "model/families/multimodal.h"

namespace graft::model::families {
namespace {

DeltaRuleConfig read_delta_rule(const Settings& settings) {
  DeltaRuleConfig rule{
      .heads = {settings.size("linear_num_key_heads", 16), settings.size("linear_num_value_heads", 32),
                settings.size("linear_key_head_dim", 128), settings.size("linear_value_head_dim", 128)},
      .taps = read_taps(settings, "linear_conv_kernel_dim", 4),
      .qkv = "linear_attn.in_proj_qkv",
      .gate = "linear_attn.in_proj_z",
      .beta = "linear_attn.in_proj_b",
      .step = "linear_attn.in_proj_a",
      .out = "linear_attn.out_proj",
      .norm = "linear_attn.norm",
      .convolution = "linear_attn.conv1d.weight",
      .log_rate = "linear_attn.A_log",
      .step_bias = "linear_attn.dt_bias"};
  settings.require(rule.heads.value % rule.heads.key == 0, "linear_num_value_heads",
                   "a multiple of linear_num_key_heads");
  return rule;
}

Config with_vision_tower(Config config) {
  config.names.stored_prefixes.clear();
  nest_text_tower(config, {"model.language_model.", "lm_head", {"model.visual."}});
  return config;
}

}  // namespace

Config qwen3_5_text(const Settings& given) {
  const Settings settings = with_defaults(given, {{"vocab_size", 248320},
                                                  {"hidden_size", 4096},
                                                  {"intermediate_size", 12288},
                                                  {"num_hidden_layers", 32},
                                                  {"num_attention_heads", 16},
                                                  {"num_key_value_heads", 4},
                                                  {"head_dim", 256},
                                                  {"max_position_embeddings", 32768},
                                                  {"partial_rotary_factor", 0.25}});
  Config config = llama_shape(settings);
  // transformers also applies this activation after the convolution.
  if (config.mlp.nonlinearity != kernels::Nonlinearity::kSilu) settings.refuse("hidden_act", "silu is");
  config.norm.counts_from_one = true;
  config.attention.rope =
      read_rope(rope_parameters(settings, 10000), config.attention.heads.size, config.max_positions);
  lengthen_context(config);
  config.attention.has_output_gate = true;
  read_attention_bias(settings, config);
  add_head_norms(config);
  config.delta_rule = read_delta_rule(settings);
  const int64_t period = settings.size("full_attention_interval", 4);
  make_recurrent(config, blocks_of_type(settings, config.blocks, "linear_attention",
                                        [&](int64_t block) { return (block + 1) % period != 0; }));
  config.names.carried = {"mtp."};  // These layers predict further tokens, for speculative decoding.
  config.names.stored_prefixes = {{"model.language_model.", "model."}};
  config.exports = {{.name = "qwen35",
                     .takes_partial_rope = true,
                     .mlp_norm = "post_attention_norm",
                     .rope_axes = rope_axes(settings, {11, 11, 10})},
                    VllmLora::kNone};
  return config;
}

Config qwen3_5_moe_text(const Settings& given) {
  const Settings settings = with_defaults(given, {{"hidden_size", 2048},
                                                  {"num_hidden_layers", 40},
                                                  {"num_key_value_heads", 2},
                                                  {"moe_intermediate_size", 512},
                                                  {"num_experts", 256},
                                                  {"num_experts_per_tok", 8}});
  Config config = qwen3_5_text(settings);
  add_experts(settings, config, "mlp.", "moe_intermediate_size");
  read_load_balancing(settings, config);
  add_shared_expert(config, "mlp.shared_expert", settings.size("shared_expert_intermediate_size", 512));
  config.mixture.shared_gate = "mlp.shared_expert_gate";
  config.exports.llama_cpp.name = "qwen35moe";
  return config;
}

Config qwen3_5(const Settings& settings) {
  return with_vision_tower(qwen3_5_text(text_settings(settings, /*usually_tied=*/false)));
}

Config qwen3_5_moe(const Settings& settings) {
  return with_vision_tower(qwen3_5_moe_text(text_settings(settings, /*usually_tied=*/false)));
}

}  // namespace graft::model::families
