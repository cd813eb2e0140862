// The settings of the mixers that Llama lacks.
#include <algorithm>
#include <cmath>

#include "export/gguf/describer.h"

namespace graft::exporting::gguf {

void Describer::describe_experts(const model::MixtureConfig& mixture) {
  const model::RouterConfig& router = mixture.router;
  set_size("expert_count", mixture.experts);
  set_size("expert_used_count", mixture.chosen);
  set_size("expert_feed_forward_length", mixture.expert.intermediate);
  if (mixture.shared) {
    set_size("expert_shared_feed_forward_length", mixture.shared->intermediate);
    set_size("expert_shared_count", kernels::ceil_div(mixture.shared->intermediate, mixture.expert.intermediate));
  }
  const std::vector<model::BlockParts>& parts = config_.parts;
  if (graph_.name != "nemotron_h_moe") {  // That one tells a block's kind by its sizes.
    const auto first = std::ranges::find_if(parts, &model::BlockParts::experts);
    require(std::all_of(first, parts.end(), std::mem_fn(&model::BlockParts::experts)) &&
                (first == parts.begin() || graph_.takes_dense_blocks),
            "these layers without experts");
    if (graph_.takes_dense_blocks) set_size("leading_dense_block_count", first - parts.begin());
  }
  const bool is_sigmoid = router.scores == model::RouterConfig::Scores::kSigmoid;
  if (is_sigmoid || graph_.takes_routing) set_size("expert_gating_func", is_sigmoid ? 2 : 1);
  require(!is_sigmoid || !router.choice_bias.empty(), "use_expert_bias = false");
  if (!graph_.takes_routing) {
    require(router.normalizes, "norm_topk_prob = false");
    return require(router.scale == 1, "routed_scaling_factor");
  }
  set("expert_weights_norm", router.normalizes);
  set_number("expert_weights_scale", router.scale);
  if (router.chosen_groups == router.groups) return;
  require(router.ranking_experts == 2, "topk_method = group_limited_greedy");
  set_size("expert_group_count", router.groups);
  set_size("expert_group_used_count", router.chosen_groups);
}

// llama.cpp caches the latent too, so to its cache the model has one key-value head.
void Describer::describe_latent_attention(const model::LatentAttentionConfig& latent) {
  const model::AttentionConfig& attention = config_.attention;
  require(attention.rotates_adjacent_pairs, "rope_interleave = false");
  set_size("attention.head_count_kv", 1);
  set_size("attention.key_length", latent.rank + latent.rotary_size);
  set_size("attention.value_length", latent.rank);
  set_size("attention.key_length_mla", attention.heads.size);
  set_size("attention.value_length_mla", latent.value_size);
  set_size("attention.q_lora_rank", latent.query_rank);
  set_size("attention.kv_lora_rank", latent.rank);
  // Under YaRN, it multiplies the scores by (1 + yarn_log_multiplier * ln(factor))².
  const double gain = std::sqrt(attention.scale * std::sqrt(static_cast<double>(attention.heads.size)));
  const auto* yarn = attention.rope ? std::get_if<Rope::Yarn>(&attention.rope->scaling) : nullptr;
  const bool is_sharpened = std::abs(gain - 1) > 1e-6;
  require(is_sharpened == (yarn != nullptr), "mscale_all_dim without YaRN, or YaRN without mscale_all_dim");
  if (is_sharpened && yarn != nullptr)
    set_number("rope.scaling.yarn_log_multiplier", (gain - 1) / std::log(yarn->factor));
}

void Describer::describe_state(const kernels::RecurrentHeads& heads, int64_t taps) {
  set_size("ssm.conv_kernel", taps);
  set_size("ssm.state_size", heads.key_size);
  set_size("ssm.group_count", heads.key);
  set_size("ssm.time_step_rank", heads.value);
  set_size("ssm.inner_size", heads.value_width());
}

void Describer::describe_delta_rule(const model::DeltaRuleConfig& rule) {
  require(rule.heads.key_size == rule.heads.value_size, "a linear_key_head_dim other than linear_value_head_dim");
  const std::vector<model::BlockParts>& parts = config_.parts;
  const int64_t period = std::ranges::find_if(parts, &model::BlockParts::attention) - parts.begin() + 1;
  for (int64_t block = 0; block < config_.blocks; ++block) {
    require(parts[block].recurrent == ((block + 1) % period != 0),
            "layer_types other than linear layers and then a full one, repeated");
  }
  set_size("full_attention_interval", period);
  describe_state(rule.heads, rule.taps);
}

void Describer::describe_mamba(const model::MambaConfig& mamba) {
  // llama.cpp has no limits on the step. It runs the published Nemotron-H without the floor that transformers gives it.
  constexpr double kNemotronsLeastStep = 0.001;
  require(mamba.least_step <= kNemotronsLeastStep && std::isinf(mamba.most_step), "this limit on Mamba's time step");
  require(mamba.convolution_bias && !mamba.in_bias && !mamba.out_bias,
          "biases in Mamba other than the convolution's alone");
  require(mamba.norm_groups == 0 || mamba.norm_groups == mamba.heads.key, "one norm across several mamba_n_groups");
  require(mamba.norm_groups == 0 || !mamba.gates_after_norm, "mamba_norm_before_gate");
  if (graph_.name == "granitehybrid") {
    require(mamba.heads.value_width() == 2 * config_.hidden, "a mamba_expand other than 2");
    set("rope.scaling.finetuned", config_.attention.rope.has_value());  // This graph takes it to mean that it has RoPE.
  }
  describe_state(mamba.heads, mamba.taps);
}

}  // namespace graft::exporting::gguf
