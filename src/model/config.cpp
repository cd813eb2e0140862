#include "model/config.h"

#include <cmath>

#include "base/settings.h"

namespace graft::model {
namespace {

using kernels::Nonlinearity;

Nonlinearity read_nonlinearity(const Settings& settings, const std::string& key, const std::string& otherwise) {
  const auto name = settings.get(key, otherwise);
  if (name == "silu" || name == "swish") return Nonlinearity::kSilu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast") return Nonlinearity::kGeluTanh;
  settings.refuse(key, "silu and the tanh forms of GELU are");
}

// transformers 4 has rope_theta and rope_scaling; transformers 5 has both in rope_parameters.
Rope read_rope(const Settings& settings, int64_t max_positions) {
  const char* key =
      settings.has("rope_scaling") && !settings.json()["rope_scaling"].empty() ? "rope_scaling" : "rope_parameters";
  const Settings parameters = settings.has(key) ? settings.nested(key) : Settings(Json::object(), settings.place());
  for (const Settings* source : {&settings, &parameters}) {
    if (source->get("partial_rotary_factor", 1.0) != 1) source->refuse("partial_rotary_factor");
  }
  const Settings& with_base = parameters.has("rope_theta") ? parameters : settings;
  Rope rope{.base = with_base.get("rope_theta", 10000.0)};
  with_base.require(rope.base > 0, "rope_theta", "positive");

  const char* type_key = parameters.has("rope_type") ? "rope_type" : "type";
  const auto type = parameters.get<std::string>(type_key, "default");
  if (type == "llama3") {
    rope.llama3 = {parameters.get<double>("factor"), parameters.get<double>("low_freq_factor"),
                   parameters.get<double>("high_freq_factor"),
                   static_cast<double>(parameters.size("original_max_position_embeddings", max_positions))};
    parameters.require(rope.llama3->factor > 0, "factor", "positive");
  } else if (type != "default") {
    parameters.refuse(type_key, "default and llama3 are");
  }
  return rope;
}

Config describe_llama(const Settings& settings) {
  Config config;
  config.hidden = settings.size("hidden_size");
  config.intermediate = settings.size("intermediate_size");
  config.blocks = settings.size("num_hidden_layers");
  config.max_positions = settings.size("max_position_embeddings", 2048);
  const int64_t heads = settings.size("num_attention_heads");
  config.heads = {heads, settings.size("num_key_value_heads", heads), settings.size("head_dim", config.hidden / heads)};
  settings.require(heads % config.heads.key_value == 0, "num_key_value_heads", "a divisor of num_attention_heads");
  settings.require(config.heads.size > 0 && config.heads.size % 2 == 0, "head_dim", "even");
  config.norm_epsilon = settings.get("rms_norm_eps", 1e-6);
  config.nonlinearity = read_nonlinearity(settings, "hidden_act", "silu");
  config.gated = true;
  config.rope = read_rope(settings, config.max_positions);
  config.attention_scale = 1 / std::sqrt(static_cast<double>(config.heads.size));
  config.attention_bias = settings.get("attention_bias", false);
  config.mlp_bias = settings.get("mlp_bias", false);
  config.tied_head = settings.get("tie_word_embeddings", false);
  config.dropout.attention = settings.probability("attention_dropout", 0);
  config.names = {.body = "model.",
                  .tokens = "model.embed_tokens",
                  .blocks = "model.layers",
                  .final_norm = "model.norm",
                  .head = "lm_head",
                  .attention_norm = "input_layernorm",
                  .attention_out = "self_attn.o_proj",
                  .mlp_norm = "post_attention_layernorm",
                  .mlp_out = "mlp.down_proj",
                  .qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
                  .mlp_in = {"mlp.gate_proj", "mlp.up_proj"}};
  return config;
}

Config describe_gpt2(const Settings& settings) {
  if (settings.get("add_cross_attention", false)) settings.refuse("add_cross_attention");
  Config config;
  config.hidden = settings.size("n_embd");
  config.intermediate = settings.size("n_inner", 4 * config.hidden);
  config.blocks = settings.size("n_layer");
  config.max_positions = settings.size("n_positions", 1024);
  const int64_t heads = settings.size("n_head");
  settings.require(config.hidden % heads == 0, "n_head", "a divisor of n_embd");
  config.heads = {heads, heads, config.hidden / heads};
  config.norm = kernels::NormKind::kLayer;
  config.norm_epsilon = settings.get("layer_norm_epsilon", 1e-5);
  config.nonlinearity = read_nonlinearity(settings, "activation_function", "gelu_new");
  if (settings.get("scale_attn_weights", true))
    config.attention_scale = 1 / std::sqrt(static_cast<double>(config.heads.size));
  config.attention_scale_falls_with_depth = settings.get("scale_attn_by_inverse_layer_idx", false);
  config.attention_bias = config.mlp_bias = config.transposed_weights = true;
  config.tied_head = settings.get("tie_word_embeddings", true);
  config.dropout = {settings.probability("embd_pdrop", 0.1F), settings.probability("resid_pdrop", 0.1F),
                    settings.probability("attn_pdrop", 0.1F)};
  config.names = {.body = "transformer.",
                  .tokens = "transformer.wte",
                  .positions = "transformer.wpe",
                  .blocks = "transformer.h",
                  .final_norm = "transformer.ln_f",
                  .head = "lm_head",
                  .attention_norm = "ln_1",
                  .attention_out = "attn.c_proj",
                  .mlp_norm = "ln_2",
                  .mlp_out = "mlp.c_proj",
                  .qkv = {"attn.c_attn"},
                  .mlp_in = {"mlp.c_fc"}};
  return config;
}

}  // namespace

Config read_config(const fs::path& folder) {
  const Settings settings = Settings::read(folder / "config.json");
  const auto family = settings.get<std::string>("model_type");
  if (family != "llama" && family != "gpt2") settings.refuse("model_type", "the architectures that are: llama, gpt2");
  if (settings.has("quantization_config")) {
    throw InputError("{}: quantization_config isn't supported; take the unquantised model, with --method qlora",
                     settings.place());
  }
  Config config = family == "llama" ? describe_llama(settings) : describe_gpt2(settings);
  config.family = family;
  config.vocabulary = settings.size("vocab_size");
  return config;
}

}  // namespace graft::model
