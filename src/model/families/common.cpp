#include "model/families/common.h"

namespace graft::model::families {

Settings with_defaults(const Settings& settings, Json defaults) {
  defaults.update(settings.json());
  return {std::move(defaults), settings.place()};
}

Config llama_shape(const Settings& given, const char* activation_key) {
  const Settings settings = with_defaults(given, {{activation_key, "silu"}});
  Config config;
  config.vocabulary = settings.size("vocab_size");
  config.hidden = settings.size("hidden_size");
  config.mlp = {.intermediate = settings.size("intermediate_size"),
                .nonlinearity = read_nonlinearity(settings, activation_key),
                .gated = true,
                .in = {"mlp.gate_proj", "mlp.up_proj"},
                .out = "mlp.down_proj"};
  config.blocks = read_depth(settings, "num_hidden_layers");
  config.max_positions = settings.size("max_position_embeddings", 2048);
  config.padding_token = std::max<int64_t>(settings.get<int64_t>("pad_token_id", -1), -1);
  const int64_t query_heads = settings.size("num_attention_heads");
  const kernels::Heads heads{query_heads, settings.size("num_key_value_heads", query_heads),
                             settings.size("head_dim", config.hidden / query_heads)};
  settings.require(heads.query % heads.key_value == 0, "num_key_value_heads", "a divisor of num_attention_heads");
  config.attention = {.heads = heads,
                      .scale = inverse_root(heads.size),
                      .qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
                      .out = "self_attn.o_proj"};
  config.windows.resize(config.blocks);
  config.parts.resize(config.blocks);
  config.norm.epsilon = settings.get("rms_norm_eps", 1e-6);
  config.tied_head = settings.get("tie_word_embeddings", false);
  config.dropout.attention = settings.probability("attention_dropout", 0);
  config.names = {.body = "model.",
                  .tokens = "model.embed_tokens",
                  .blocks = "model.layers",
                  .final_norm = "model.norm",
                  .head = "lm_head",
                  .attention_norm = "input_layernorm",
                  .mlp_norm = "post_attention_layernorm"};
  config.load_block = load_transformer_block;
  return config;
}

Rope whole_head_rope(const Settings& parameters, const Config& config) {
  if (parameters.get("partial_rotary_factor", 1.0) != 1) parameters.refuse("partial_rotary_factor");
  return read_rope(parameters, config.attention.heads.size, config.max_positions);
}

// Linear and YaRN scaling lengthen the context by their factor, and config.json usually keeps the original length in
// max_position_embeddings. The other kinds state their full length there. vLLM reads them so too.
void lengthen_context(Config& config) {
  if (!config.attention.rope) return;
  const Rope& rope = *config.attention.rope;
  double factor = 0;
  if (const auto* linear = std::get_if<Rope::Linear>(&rope.scaling)) factor = linear->factor;
  if (const auto* yarn = std::get_if<Rope::Yarn>(&rope.scaling)) factor = yarn->factor;
  constexpr double kLargestSize = (1 << 30) - 1;  // The limit on any size in config.json.
  const double lengthened = std::min(kLargestSize, factor * static_cast<double>(rope.original_positions));
  config.max_positions = std::max(config.max_positions, static_cast<int64_t>(lengthened));
}

void add_rope(const Settings& settings, Config& config) {
  config.attention.rope = whole_head_rope(rope_parameters(settings, 10000), config);
  lengthen_context(config);
}

// rope_parameters has a part for each type of layer. The older rope_scaling is for the full ones alone.
void add_ropes_by_layer_type(const Settings& settings, Config& config, double full_base, double windowed_base) {
  const auto rope_for = [&](const char* type, double base, bool scaled) {
    const bool nested = settings.has("rope_parameters") && settings.nested("rope_parameters").has(type);
    Json parameters = nested ? settings.nested("rope_parameters").nested(type).json() : Json::object();
    if (scaled && settings.has("rope_scaling")) parameters.update(settings.nested("rope_scaling").json());
    return whole_head_rope(rope_parameters({{{"rope_parameters", parameters}}, settings.place()}, base), config);
  };
  config.attention.rope = rope_for("full_attention", full_base, true);
  config.vary_attention = [windowed = rope_for("sliding_attention", windowed_base, false)](int64_t,
                                                                                           AttentionConfig& own) {
    if (own.window > 0) own.rope = windowed;
  };
}

kernels::Nonlinearity read_nonlinearity(const Settings& settings, const std::string& key) {
  const auto name = settings.get<std::string>(key);
  if (name == "silu" || name == "swish") return kernels::Nonlinearity::kSilu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast") return kernels::Nonlinearity::kGeluTanh;
  if (name == "relu2") return kernels::Nonlinearity::kReluSquared;
  settings.refuse(key, "silu, relu2 and the tanh forms of GELU are");
}

int64_t read_depth(const Settings& settings, const std::string& key) {
  if (settings.has("per_layer_config") && !settings.json()["per_layer_config"].empty())
    settings.refuse("per_layer_config");
  settings.require(settings.size(key) <= 4096, key, "at most 4096");
  return settings.size(key);
}

void read_attention_bias(const Settings& settings, Config& config) {
  AttentionConfig& attention = config.attention;
  attention.bias_setting = "attention_bias";
  attention.qkv_bias = attention.out_bias = settings.get(attention.bias_setting, false);
}

std::vector<bool> blocks_of_type(const Settings& settings, int64_t blocks, const std::string& type,
                                 const std::function<bool(int64_t block)>& usually) {
  Json types = settings.json().value("layer_types", Json());
  // These are the names that transformers 4 had in Mamba's hybrids.
  if (types.is_array()) std::ranges::replace(types, Json("attention"), Json("full_attention"));
  if (types.is_array()) std::ranges::replace(types, Json("mamba"), Json("linear_attention"));
  const auto known = [&](const Json& each) { return each == "full_attention" || each == type; };
  settings.require(
      types.is_null() || (types.is_array() && std::ssize(types) == blocks && std::ranges::all_of(types, known)),
      "layer_types", fmt::format("full_attention or {} for each layer", type));
  std::vector<bool> has_type(blocks);
  for (int64_t block = 0; block < blocks; ++block)
    has_type[block] = types.is_null() ? usually(block) : types[block] == type;
  return has_type;
}

void read_windows(const Settings& settings, Config& config, int64_t window,
                  const std::function<bool(int64_t block)>& slides) {
  const std::vector<bool> is_sliding = blocks_of_type(settings, config.blocks, "sliding_attention", slides);
  for (int64_t block = 0; block < config.blocks; ++block) config.windows[block] = is_sliding[block] ? window : 0;
}

void make_recurrent(Config& config, const std::vector<bool>& is_recurrent) {
  for (int64_t block = 0; block < config.blocks; ++block) {
    config.parts[block].recurrent = is_recurrent[block];
    config.parts[block].attention = !is_recurrent[block];
  }
}

int64_t read_taps(const Settings& settings, const std::string& key, int64_t usual) {
  const int64_t taps = settings.size(key, usual);
  settings.require(taps >= 2 && taps <= kernels::kMostTaps, key, fmt::format("from 2 to {}", kernels::kMostTaps));
  return taps;
}

void add_head_norms(Config& config) {
  config.attention.query_norm = "self_attn.q_norm";
  config.attention.key_norm = "self_attn.k_norm";
}

}  // namespace graft::model::families
