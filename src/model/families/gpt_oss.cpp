// OpenAI's gpt-oss. Its attention has sinks and alternating windows, and its experts have biases and a clamped SwiGLU.
#include "model/families/mixtures.h"

namespace graft::model::families {

Config gpt_oss(const Settings& given) {
  Json defaults = {{"num_key_value_heads", 8}, {"head_dim", 64},       {"max_position_embeddings", 131072},
                   {"rms_norm_eps", 1e-5},     {"rope_theta", 150000}, {"sliding_window", 128},
                   {"attention_bias", true},   {"num_experts", 128},   {"num_experts_per_tok", 4}};
  defaults["rope_parameters"] = {
      {"rope_type", "yarn"}, {"factor", 32}, {"truncate", false}, {"original_max_position_embeddings", 4096}};
  const Settings settings = with_defaults(given, std::move(defaults));
  if (settings.get<double>("swiglu_limit", kernels::kSwigluLimit) != kernels::kSwigluLimit)
    settings.refuse("swiglu_limit", "transformers reads it but always uses 7");
  Config config = llama_shape(settings);
  add_rope(settings, config);
  read_attention_bias(settings, config);
  read_windows(settings, config, settings.size("sliding_window", 0), [](int64_t block) { return block % 2 == 0; });
  config.attention.sinks = "self_attn.sinks";
  config.mlp.nonlinearity = kernels::Nonlinearity::kClampedSwiglu;
  add_experts(settings, config, "mlp.", "intermediate_size");
  read_load_balancing(settings, config);
  keep_in_stacks(config);
  MixtureConfig& mixture = config.mixture;
  mixture.router.name = "mlp.router";
  mixture.router.bias = mixture.expert.bias = mixture.expert.transposed = true;
  config.exports = {{.name = "gpt-oss",
                     .nonlinearity = kernels::Nonlinearity::kClampedSwiglu,
                     .takes_biases = true,
                     .takes_windows = true,
                     .needs_own_head = true,
                     .fused_mlp = LlamaCppGraph::FusedMlp::kSplits,
                     .mlp_norm = "post_attention_norm"},
                    VllmLora::kNone};
  return config;
}

}  // namespace graft::model::families
