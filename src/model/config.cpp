// The families. A key that config.json leaves out has the default of transformers' class for that family.
#include "model/config.h"

#include <fmt/ranges.h>

#include <cmath>
#include <map>

namespace graft::model {
namespace {

using kernels::Nonlinearity;

Nonlinearity read_nonlinearity(const Settings& settings, const std::string& key) {
  const auto name = settings.get<std::string>(key);
  if (name == "silu" || name == "swish") return Nonlinearity::kSilu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast") return Nonlinearity::kGeluTanh;
  settings.refuse(key, "silu and the tanh forms of GELU are");
}

// A key that is there but null keeps its null, which for a window or a cap means none.
Settings with_defaults(const Settings& settings, Json defaults) {
  defaults.update(settings.json());
  return {std::move(defaults), settings.place()};
}

int64_t read_depth(const Settings& settings, const std::string& key) {
  settings.require(settings.size(key) <= 4096, key, "at most 4096");
  return settings.size(key);
}

double inverse_root(double value) { return 1 / std::sqrt(value); }

Rope whole_head_rope(const Settings& parameters, const Config& config) {
  if (parameters.get("partial_rotary_factor", 1.0) != 1) parameters.refuse("partial_rotary_factor");
  return read_rope(parameters, config.heads.size, config.max_positions);
}

void read_attention_bias(const Settings& settings, Biases& biases) {
  biases.attention_is_a_setting = true;
  biases.qkv = biases.attention_out = settings.get("attention_bias", false);
}

// By layer_types, or without it by the family's rule.
template <class Rule>
void read_windows(const Settings& settings, Config& config, int64_t window, const Rule& slides) {
  const Json types = settings.json().value("layer_types", Json());
  const auto known = [](const Json& type) { return type == "full_attention" || type == "sliding_attention"; };
  settings.require(
      types.is_null() || (types.is_array() && std::ssize(types) == config.blocks && std::ranges::all_of(types, known)),
      "layer_types", "full_attention or sliding_attention for each layer");
  for (int64_t block = 0; block < config.blocks; ++block)
    config.windows[block] = (types.is_null() ? slides(block) : types[block] == "sliding_attention") ? window : 0;
}

// What the families that descend from Llama share, apart from their RoPE.
Config llama_shape(const Settings& given, const char* activation_key = "hidden_act") {
  const Settings settings = with_defaults(given, {{activation_key, "silu"}});
  Config config;
  config.hidden = settings.size("hidden_size");
  config.intermediate = settings.size("intermediate_size");
  config.blocks = read_depth(settings, "num_hidden_layers");
  config.max_positions = settings.size("max_position_embeddings", 2048);
  config.padding_token = std::max<int64_t>(settings.get<int64_t>("pad_token_id", -1), -1);
  const int64_t heads = settings.size("num_attention_heads");
  config.heads = {heads, settings.size("num_key_value_heads", heads), settings.size("head_dim", config.hidden / heads)};
  settings.require(heads % config.heads.key_value == 0, "num_key_value_heads", "a divisor of num_attention_heads");
  config.norm_epsilon = settings.get("rms_norm_eps", 1e-6);
  config.nonlinearity = read_nonlinearity(settings, activation_key);
  config.gated = true;
  config.windows.resize(config.blocks);
  config.attention_scale = inverse_root(static_cast<double>(config.heads.size));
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

Config with_rope(const Settings& settings, Config config) {
  config.rope = whole_head_rope(rope_parameters(settings, 10000), config);
  return config;
}

void name_head_norms(ModuleNames& names) {
  names.query_norm = "self_attn.q_norm";
  names.key_norm = "self_attn.k_norm";
}

Config llama(const Settings& settings) {
  Config config = with_rope(settings, llama_shape(settings));
  read_attention_bias(settings, config.biases);
  config.biases.mlp_is_a_setting = true;
  config.biases.mlp = settings.get("mlp_bias", false);
  return config;
}

Config granite(const Settings& settings) {
  Config config = llama(settings);
  config.attention_scale = settings.get("attention_multiplier", 1.0);
  config.embedding_scale = settings.get("embedding_multiplier", 1.0);
  config.residual_scale = settings.get("residual_multiplier", 1.0);
  config.logit_scale = 1 / settings.get("logits_scaling", 1.0);
  settings.require(std::isfinite(config.logit_scale), "logits_scaling", "other than 0");
  return config;
}

Config mistral(const Settings& given) {
  const Settings settings =
      with_defaults(given, {{"num_key_value_heads", 8}, {"max_position_embeddings", 131072}, {"sliding_window", 4096}});
  Config config = with_rope(settings, llama_shape(settings));
  // With layer_types, transformers' AutoConfig takes the model for Ministral.
  read_windows(settings, config, settings.size("sliding_window", 0), [](int64_t) { return true; });
  return config;
}

Config mixtral(const Settings& given) {
  const Settings settings =
      with_defaults(given, {{"rope_theta", 1e6}, {"rms_norm_eps", 1e-5}, {"sliding_window", nullptr}});
  for (const char* key : {"layer_types", "router_jitter_noise"}) {
    if (settings.has(key) && settings.json()[key] != 0) settings.refuse(key);
  }
  Config config = mistral(settings);
  config.mixture = {settings.size("num_local_experts", settings.size("num_experts", 8)),
                    settings.size("num_experts_per_tok", 2), settings.get("router_aux_loss_coef", 0.001),
                    settings.get("output_router_logits", false)};
  settings.require(config.mixture.experts <= 4096,
                   settings.has("num_local_experts") ? "num_local_experts" : "num_experts", "at most 4096");
  settings.require(config.mixture.chosen <= config.mixture.experts, "num_experts_per_tok", "at most num_local_experts");
  config.names.router = "block_sparse_moe.gate";
  config.names.experts = "block_sparse_moe.experts";
  config.names.mlp_in = {"w1", "w3"};
  config.names.mlp_out = "w2";
  return config;
}

Config qwen_shape(const Settings& given) {
  const Settings settings =
      with_defaults(given, {{"num_key_value_heads", 32}, {"max_position_embeddings", 32768}, {"sliding_window", 4096}});
  Config config = with_rope(settings, llama_shape(settings));
  const auto first = settings.get<int64_t>("max_window_layers", 28);
  read_windows(settings, config, settings.get("use_sliding_window", false) ? settings.size("sliding_window", 0) : 0,
               [&](int64_t block) { return block >= first; });
  return config;
}

Config qwen2(const Settings& settings) {
  Config config = qwen_shape(settings);
  config.biases.qkv = true;
  return config;
}

Config qwen3(const Settings& settings) {
  Config config = qwen_shape(with_defaults(settings, {{"head_dim", 128}}));
  read_attention_bias(settings, config.biases);
  name_head_norms(config.names);
  return config;
}

// Every `period`th block sees the whole row.
Config gemma_shape(const Settings& given, int64_t period) {
  const Settings settings = with_defaults(given, {{"num_key_value_heads", 4},
                                                  {"head_dim", 256},
                                                  {"hidden_activation", "gelu_pytorch_tanh"},
                                                  {"tie_word_embeddings", true},
                                                  {"pad_token_id", 0},
                                                  {"sliding_window", 4096}});
  if (settings.get("use_bidirectional_attention", false)) settings.refuse("use_bidirectional_attention");
  Config config = llama_shape(settings, "hidden_activation");
  read_attention_bias(settings, config.biases);
  read_windows(settings, config, settings.size("sliding_window", 0),
               [&](int64_t block) { return (block + 1) % period != 0; });
  config.gains_count_from_one = true;
  config.attention_scale = inverse_root(static_cast<double>(settings.size("query_pre_attn_scalar", 256)));
  config.embedding_scale = std::sqrt(static_cast<double>(config.hidden));
  config.logit_cap = std::abs(settings.get("final_logit_softcapping", 0.0));
  config.names.attention_output_norm = "post_attention_layernorm";
  config.names.mlp_norm = "pre_feedforward_layernorm";
  config.names.mlp_output_norm = "post_feedforward_layernorm";
  return config;
}

Config gemma2(const Settings& given) {
  const Settings settings = with_defaults(
      given, {{"max_position_embeddings", 8192}, {"attn_logit_softcapping", 50}, {"final_logit_softcapping", 30}});
  Config config = with_rope(settings, gemma_shape(settings, 2));
  config.score_cap = std::abs(settings.get("attn_logit_softcapping", 0.0));
  return config;
}

Config gemma3(const Settings& given) {
  const Settings settings = with_defaults(given, {{"max_position_embeddings", 131072}});
  if (settings.has("attn_logit_softcapping"))
    settings.refuse("attn_logit_softcapping", "transformers reads it for Gemma 3 but never applies it");
  Config config = gemma_shape(settings, settings.size("sliding_window_pattern", 6));
  name_head_norms(config.names);
  // rope_parameters has a part for each type of layer. The older rope_scaling is for the full ones alone.
  const auto rope_for = [&](const char* type, double base, bool scaled) {
    const bool nested = settings.has("rope_parameters") && settings.nested("rope_parameters").has(type);
    Json parameters = nested ? settings.nested("rope_parameters").nested(type).json() : Json::object();
    if (scaled && settings.has("rope_scaling")) parameters.update(settings.nested("rope_scaling").json());
    return whole_head_rope(rope_parameters({{{"rope_parameters", parameters}}, settings.place()}, base), config);
  };
  config.rope = rope_for("full_attention", settings.get("rope_theta", 1e6), true);
  config.window_rope = rope_for("sliding_attention", settings.get("rope_local_base_freq", 1e4), false);
  return config;
}

Config phi3(const Settings& given) {
  const Settings settings = with_defaults(given, {{"max_position_embeddings", 4096},
                                                  {"original_max_position_embeddings", 4096},
                                                  {"rms_norm_eps", 1e-5},
                                                  {"pad_token_id", 32000}});
  Config config = llama_shape(settings);
  const Settings parameters = rope_parameters(settings, 10000);
  Json renamed = parameters.json();
  if (renamed["rope_type"] == "su" || renamed["rope_type"] == "yarn") renamed["rope_type"] = "longrope";
  config.rope = read_rope({renamed, parameters.place()}, config.heads.size, config.max_positions);
  std::ranges::fill(config.windows, settings.size("sliding_window", 0));
  config.dropout.hidden = settings.probability("resid_pdrop", 0);  // transformers never applies embd_pdrop.
  config.names.qkv = {"self_attn.qkv_proj"};
  config.names.mlp_in = {"mlp.gate_up_proj"};
  return config;
}

Config gpt_shape(const Settings& given) {
  const Settings settings = with_defaults(given, {{"activation_function", "gelu_new"}});
  if (settings.get("add_cross_attention", false)) settings.refuse("add_cross_attention");
  Config config;
  config.hidden = settings.size("n_embd");
  config.intermediate = settings.size("n_inner", 4 * config.hidden);
  config.blocks = read_depth(settings, "n_layer");
  config.max_positions = settings.size("n_positions", 1024);
  const int64_t heads = settings.size("n_head");
  settings.require(config.hidden % heads == 0, "n_head", "a divisor of n_embd");
  config.heads = {heads, heads, config.hidden / heads};
  config.norm = kernels::NormKind::kLayer;
  config.norm_epsilon = settings.get("layer_norm_epsilon", 1e-5);
  config.nonlinearity = read_nonlinearity(settings, "activation_function");
  config.windows.resize(config.blocks);
  if (settings.get("scale_attn_weights", true))
    config.attention_scale = inverse_root(static_cast<double>(config.heads.size));
  config.biases = {.qkv = true, .attention_out = true, .mlp = true};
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

Config gpt2(const Settings& settings) {
  Config config = gpt_shape(settings);
  config.attention_scale_falls_with_depth = settings.get("scale_attn_by_inverse_layer_idx", false);
  config.transposed_weights = true;
  return config;
}

Config gpt_bigcode(const Settings& settings) {
  Config config = gpt_shape(settings);
  config.qkv_alternate_by_head = !settings.get("multi_query", true);
  if (!config.qkv_alternate_by_head) config.heads.key_value = 1;
  return config;
}

// Linear and YaRN scaling lengthen the context by their factor, and config.json usually keeps the original length in
// max_position_embeddings. The other kinds state their full length there, and give 0 here. vLLM reads them so too.
int64_t stretched_positions(const Rope& rope) {
  double factor = 0;
  if (const auto* linear = std::get_if<Rope::Linear>(&rope.scaling)) factor = linear->factor;
  if (const auto* yarn = std::get_if<Rope::Yarn>(&rope.scaling)) factor = yarn->factor;
  constexpr double kLargestSize = (1 << 30) - 1;  // As for any size in config.json.
  return static_cast<int64_t>(std::min(kLargestSize, factor * static_cast<double>(rope.original_positions)));
}

void check_quantization(const Settings& settings) {
  const char* advice = "only bitsandbytes' NF4 and FP4 are. Take the unquantised model, with --method qlora";
  if (settings.get<std::string>("quant_method", "bitsandbytes") != "bitsandbytes")
    settings.refuse("quant_method", advice);
  if (settings.get("load_in_8bit", false)) settings.refuse("load_in_8bit", advice);
  const auto type = settings.get<std::string>("bnb_4bit_quant_type", "fp4");
  if (type != "nf4" && type != "fp4") settings.refuse("bnb_4bit_quant_type", advice);
}

}  // namespace

Config read_config(const fs::path& folder) {
  const std::map<std::string, Config (*)(const Settings&)> families = {
      {"gemma2", gemma2},   {"gemma3_text", gemma3}, {"gpt2", gpt2},       {"gpt_bigcode", gpt_bigcode},
      {"granite", granite}, {"llama", llama},        {"mistral", mistral}, {"mixtral", mixtral},
      {"phi3", phi3},       {"qwen2", qwen2},        {"qwen3", qwen3}};
  const Settings settings = Settings::read(folder / "config.json");
  const auto family = families.find(settings.get<std::string>("model_type"));
  if (family == families.end()) {
    std::vector<std::string> names;
    names.reserve(families.size());
    for (const auto& [name, describe] : families) names.push_back(name);
    settings.refuse("model_type", fmt::format("the architectures that are: {}", fmt::join(names, ", ")));
  }
  if (settings.has("per_layer_config") && !settings.json()["per_layer_config"].empty())
    settings.refuse("per_layer_config");
  Config config = family->second(settings);
  config.family = family->first;
  // Gemma 3's max_position_embeddings already has its RoPE's factor in it.
  if (config.rope && config.family != "gemma3_text")
    config.max_positions = std::max(config.max_positions, stretched_positions(*config.rope));
  config.vocabulary = settings.size("vocab_size");
  config.prequantized = settings.has("quantization_config");
  if (config.prequantized) check_quantization(settings.nested("quantization_config"));
  return config;
}

}  // namespace graft::model
