#include "export/gguf/architecture.h"

#include <algorithm>
#include <cmath>

#include "base/spelling.h"
#include "export/gguf/describer.h"

namespace graft::exporting::gguf {

Architecture Describer::run() && {
  result_.name = graph_.name;
  result_.rotates_adjacent_pairs = graph_.rotates_adjacent_pairs;
  result_.metadata["general.architecture"] = result_.name;
  describe_blocks();
  describe_scales();
  if (config_.attention.rope) describe_rope(*config_.attention.rope);
  if (graph_.name == "gemma4") {
    describe_gemma4();
  } else {
    describe_windows();
  }
  if (config_.mixture.experts > 0) describe_experts(config_.mixture);
  if (config_.latent_attention) describe_latent_attention(*config_.latent_attention);
  if (config_.delta_rule) describe_delta_rule(*config_.delta_rule);
  if (config_.mamba) describe_mamba(*config_.mamba);
  if (config_.short_convolution) set_size("shortconv.l_cache", config_.short_convolution->taps);
  for (const auto& [key, size] : graph_.sizes) set_size(key, size);
  set_size("context_length", context_);
  return std::move(result_);
}

std::vector<int32_t> Describer::by_block(const SizeOf& size_of) const {
  std::vector<int32_t> sizes(config_.blocks);
  for (int64_t block = 0; block < config_.blocks; ++block) sizes[block] = static_cast<int32_t>(size_of(block));
  return sizes;
}

void Describer::set_sizes(std::string_view key, const SizeOf& size_of) {
  const std::vector<int32_t> sizes = by_block(size_of);
  if (std::ranges::count(sizes, sizes[0]) == config_.blocks) return set_size(key, sizes[0]);
  set(key, sizes);
}

void Describer::require(bool holds, std::string_view setting) const {
  if (holds) return;
  throw InputError("{}: llama.cpp's {} can't express {}; export {}, for another server", config_.place, graph_.name,
                   setting, spell("to", "merged"));
}

void Describer::limit_context(int64_t length, const std::string& reason) {
  if (length >= context_) return;
  context_ = length;
  result_.warnings.push_back(
      fmt::format("{}, so the file's context length is {}, not {}", reason, length, config_.max_positions));
}

void Describer::describe_blocks() {
  require(config_.mlp.nonlinearity == graph_.nonlinearity,
          config_.mlp.gated ? "this hidden_act" : "this activation_function");
  require(graph_.takes_head_size || config_.attention.heads.query_width() == config_.hidden,
          "a head_dim other than hidden_size / num_attention_heads");
  require(graph_.takes_biases || !config_.attention.out_bias, "attention_bias, or a lora_bias that sets it");
  require(graph_.takes_biases || !config_.mlp.bias, "mlp_bias, or a lora_bias that sets it");
  require(!config_.attention.qkv_bias || config_.attention.multipliers.input == 1,
          "attention_bias beside attention_in_multiplier");
  require(graph_.name != "gemma2" || config_.tied_head,
          "a head apart from the embedding (tie_word_embeddings = false, or an adapter on either)");
  require(!graph_.needs_own_head || !config_.tied_head, "tie_word_embeddings");
  require(graph_.name != "gpt-oss" || config_.attention.out_bias, "attention_bias = false");
  set_size("vocab_size", config_.vocabulary);
  set_size("embedding_length", config_.hidden);
  set_sizes("feed_forward_length", [&](int64_t block) -> int64_t {
    const model::BlockParts parts = config_.parts[block];
    if (parts.mlp || graph_.takes_dense_blocks) return config_.mlp_of(block).intermediate;
    return parts.experts ? config_.mixture.expert.intermediate : 0;
  });
  set_size("block_count", config_.blocks);
  set_size("attention.head_count", config_.attention.heads.query);
  // Most graphs tell a block without attention by a 0 here. The delta rule's has a key of its own for that.
  set_sizes("attention.head_count_kv", [&](int64_t block) {
    return config_.parts[block].attention || config_.delta_rule ? config_.attention_of(block).heads.key_value : 0;
  });
  set_size("attention.key_length", config_.attention.heads.size);
  set_size("attention.value_length", config_.attention.heads.size);
  const bool rms = config_.norm.kind == kernels::NormKind::kRms;
  set_number(rms ? "attention.layer_norm_rms_epsilon" : "attention.layer_norm_epsilon", config_.norm.epsilon);
}

void Describer::describe_scales() {
  if (graph_.takes_multipliers) {
    set_number("attention.scale", config_.attention.scale);
    set_number("embedding_scale", config_.embedding_scale);
    set_number("residual_scale", config_.residual_scale);
    set_number("logit_scale", 1 / config_.logit_scale);
  } else if (graph_.scales_scores && !config_.latent_attention) {
    const bool is_27b = config_.blocks == graph_.blocks_of_27b;
    const int64_t width = is_27b ? config_.hidden / config_.attention.heads.query : config_.attention.heads.size;
    result_.query_scale = config_.attention.scale * std::sqrt(static_cast<double>(width));
  }
  const bool always_caps = graph_.name == "gemma2";
  require((config_.attention.score_cap != 0) == always_caps,
          always_caps ? "attn_logit_softcapping = null" : "attn_logit_softcapping");
  require(config_.logit_cap != 0 || !always_caps, "final_logit_softcapping = null");
  if (config_.attention.score_cap != 0) set_number("attn_logit_softcapping", config_.attention.score_cap);
  if (config_.logit_cap != 0) set_number("final_logit_softcapping", config_.logit_cap);
}

Architecture describe(const model::Config& config) {
  if (!config.exports.llama_cpp.name.empty()) return Describer(config).run();
  throw InputError("{}: model_type = {} has no GGUF form; export {}", config.place, config.family,
                   spell("to", "merged"));
}

}  // namespace graft::exporting::gguf
