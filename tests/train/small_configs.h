// The configs of the small models that the tests of the GPU path use.
#pragma once

#include "model/weights/loading.h"

namespace graft::train {

inline constexpr int64_t kVocabulary = 96;

inline Json qwen() {
  return {
      {"model_type", "qwen3"},      {"vocab_size", kVocabulary}, {"hidden_size", 64},        {"intermediate_size", 64},
      {"num_hidden_layers", 2},     {"num_attention_heads", 4},  {"num_key_value_heads", 2}, {"head_dim", 16},
      {"tie_word_embeddings", true}};
}

// It has biases, learned positions and, by default, dropout.
inline Json gpt() {
  return {{"model_type", "gpt2"}, {"vocab_size", kVocabulary}, {"n_embd", 64}, {"n_layer", 2},
          {"n_head", 4},          {"n_positions", 32}};
}

// It has soft caps, a window, and norms after its branches.
inline Json gemma() {
  return {{"model_type", "gemma2"},  {"vocab_size", kVocabulary}, {"hidden_size", 64},
          {"intermediate_size", 64}, {"num_hidden_layers", 2},    {"num_attention_heads", 4},
          {"head_dim", 16},          {"num_key_value_heads", 2},  {"sliding_window", 8}};
}

inline Json qwen_with(const Json& changes) {
  Json config = qwen();
  config.update(changes);
  return config;
}

// One family for each kind of mixer: experts, the delta rule, Mamba-2, a short convolution, and attention with sinks.
inline std::vector<Json> other_mixers() {
  return {qwen_with({{"model_type", "qwen3_moe"},
                     {"num_experts", 4},
                     {"num_experts_per_tok", 2},
                     {"moe_intermediate_size", 16},
                     {"router_aux_loss_coef", 0.1}}),
          qwen_with({{"model_type", "qwen3_5_text"},
                     {"layer_types", {"linear_attention", "full_attention"}},
                     {"linear_num_key_heads", 2},
                     {"linear_num_value_heads", 4},
                     {"linear_key_head_dim", 16},
                     {"linear_value_head_dim", 16}}),
          qwen_with({{"model_type", "falcon_h1"}, {"mamba_n_heads", 4}, {"mamba_d_state", 16}, {"mamba_d_ssm", 64}}),
          qwen_with({{"model_type", "lfm2"}, {"layer_types", {"conv", "full_attention"}}, {"block_multiple_of", 8}}),
          qwen_with({{"model_type", "gpt_oss"}, {"num_local_experts", 4}, {"num_experts_per_tok", 2}})};
}

inline model::Decoder blank_decoder(const Json& config) {
  return model::load_decoder(model::blank_model(model::read_config(Settings(config, "config.json"))));
}

}  // namespace graft::train
