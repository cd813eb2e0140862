// NVIDIA's Nemotron-H, each of whose blocks is one mixer of any kind, and TII's Falcon-H1, whose blocks have Mamba-2
// and attention side by side.
#include "model/families/mixtures.h"

namespace graft::model::families {
namespace {

std::vector<double> read_factors(const Settings& settings, const std::string& key, size_t count) {
  const Json list = settings.has(key) ? settings.json()[key] : Json(std::vector(count, 1.0));
  settings.require(list.is_array() && list.size() == count && std::ranges::all_of(list, &Json::is_number), key,
                   fmt::format("a list of {} numbers", count));
  return list.get<std::vector<double>>();
}

void read_step_limits(const Settings& settings, MambaConfig& mamba) {
  if (!settings.has("time_step_limit")) return;
  const Json& limits = settings.json()["time_step_limit"];
  const Json infinity = {{"__float__", "Infinity"}};
  settings.require(limits.is_array() && limits.size() == 2 && limits[0].is_number() &&
                       (limits[1].is_number() || limits[1] == infinity),
                   "time_step_limit", "a list of two numbers");
  mamba.least_step = limits[0].get<double>();
  if (limits[1].is_number()) mamba.most_step = limits[1].get<double>();
}

// Returns a letter for each block: M is Mamba, * attention, - an MLP, and E experts.
std::string read_nemotron_pattern(const Settings& settings) {
  const char* key = settings.has("layer_types") ? "layer_types" : "layers_block_type";
  if (!settings.has(key)) return settings.get<std::string>("hybrid_override_pattern");
  const std::map<Json, char> letters = {{"linear_attention", 'M'}, {"mamba", 'M'}, {"full_attention", '*'},
                                        {"attention", '*'},        {"mlp", '-'},   {"moe", 'E'}};
  std::string pattern;
  for (const Json& type : settings.json()[key]) {
    settings.require(letters.contains(type), key, "linear_attention, full_attention, mlp or moe for each layer");
    pattern += letters.at(type);
  }
  return pattern;
}

MambaConfig read_nemotron_mamba(const Settings& settings) {
  // Older configs have the second of each pair of keys, which then wins.
  const auto key = [&](const char* usual, const char* older) { return settings.has(older) ? older : usual; };
  if (settings.get<std::string>("mamba_hidden_act", "silu") != "silu") settings.refuse("mamba_hidden_act");
  MambaConfig mamba{
      .heads = {settings.size(key("n_groups", "mamba_n_groups"), 8), settings.size("mamba_num_heads", 128),
                settings.size("ssm_state_size", 128), settings.size("mamba_head_dim", 64)},
      .taps = read_taps(settings, key("conv_kernel", "mamba_d_conv"), 4),
      .least_step = settings.get(key("time_step_min", "mamba_dt_min"), 0.001),
      .in_bias = settings.get("use_bias", false),
      .convolution_bias = settings.get(key("use_conv_bias", "mamba_conv_bias"), true),
      .prefix = "mixer."};
  settings.require(mamba.heads.value % mamba.heads.key == 0, "mamba_num_heads", "a multiple of n_groups");
  mamba.norm_groups = mamba.heads.key;
  mamba.out_bias = mamba.in_bias;
  return mamba;
}

void add_nemotron_experts(const Settings& settings, Config& config) {
  if (settings.has("moe_latent_size")) settings.refuse("moe_latent_size");
  add_experts(settings, config, "mixer.", "moe_intermediate_size");
  MixtureConfig& mixture = config.mixture;
  mixture.expert.gated = false;
  mixture.expert.in = {"up_proj"};
  mixture.stacks.in = "mixer.experts.up_proj";
  add_shared_expert(config, "mixer.shared_experts", settings.size("moe_shared_expert_intermediate_size", 7688));
  if (mixture.shared) mixture.shared->bias = config.mlp.bias;
  read_grouped_routing(settings, config);
  use_sigmoid_routing(config);
}

}  // namespace

MambaConfig read_mamba(const Settings& settings, const Config& config, int64_t width) {
  if (config.mlp.nonlinearity != kernels::Nonlinearity::kSilu) settings.refuse("hidden_act", "silu is");
  const int64_t heads = settings.size("mamba_n_heads", 128);
  MambaConfig mamba{
      .heads = {settings.size("mamba_n_groups", 1), heads, settings.size("mamba_d_state", 256), width / heads},
      .taps = read_taps(settings, "mamba_d_conv", 4),
      .in_bias = settings.get("mamba_proj_bias", false),
      .convolution_bias = settings.get("mamba_conv_bias", true),
      .prefix = "mamba."};
  settings.require(width % heads == 0 && heads % mamba.heads.key == 0, "mamba_n_heads",
                   fmt::format("a divisor of Mamba's width, {}, and a multiple of mamba_n_groups", width));
  read_step_limits(settings, mamba);
  return mamba;
}

Config nemotron_h(const Settings& given) {
  const std::string pattern = read_nemotron_pattern(given);
  given.require(!pattern.empty() && pattern.find_first_not_of("M*-E") == std::string::npos, "hybrid_override_pattern",
                "M, *, - or E for each layer");
  Json json = with_defaults(given, {{"num_key_value_heads", 8},
                                    {"head_dim", 128},
                                    {"max_position_embeddings", 4096},
                                    {"pad_token_id", 0},
                                    {"mlp_hidden_act", "relu2"},
                                    {"num_experts", 8},
                                    {"num_experts_per_tok", 2},
                                    {"moe_intermediate_size", 7688},
                                    {"norm_topk_prob", true}})
                  .json();
  json["num_hidden_layers"] = pattern.size();
  const Settings settings(std::move(json), given.place());
  Config config = llama_shape(settings, "mlp_hidden_act");
  config.norm.epsilon = settings.get("layer_norm_epsilon", 1e-5);
  config.attention.qkv = {"mixer.q_proj", "mixer.k_proj", "mixer.v_proj"};
  config.attention.out = "mixer.o_proj";
  config.mlp.gated = false;
  config.mlp.bias = settings.get("mlp_bias", false);
  config.mlp.in = {"mixer.up_proj"};
  config.mlp.out = "mixer.down_proj";
  config.mamba = read_nemotron_mamba(settings);
  const bool has_experts = pattern.find('E') != std::string::npos;
  if (has_experts) add_nemotron_experts(settings, config);
  std::ranges::transform(pattern, config.parts.begin(), [](char letter) {
    return BlockParts{
        .attention = letter == '*', .recurrent = letter == 'M', .mlp = letter == '-', .experts = letter == 'E'};
  });
  config.names = {.body = "backbone.",
                  .tokens = "backbone.embeddings",
                  .blocks = "backbone.layers",
                  .final_norm = "backbone.norm_f",
                  .head = "lm_head",
                  .attention_norm = "norm",
                  .mlp_norm = "norm",
                  .carried = {"mtp."},
                  .unadaptable = {".out_proj"},
                  .loaded_prefixes = {{"backbone.", "model."}},
                  .stored_prefixes = {{"model.", "backbone."}}};
  config.exports = {{.name = has_experts ? "nemotron_h_moe" : "nemotron_h",
                     .nonlinearity = kernels::Nonlinearity::kReluSquared,
                     .takes_biases = !has_experts,
                     .takes_routing = true,
                     .mlp_norm = "attn_norm"},
                    VllmLora::kNone};
  return config;
}

Config falcon_h1(const Settings& given) {
  const Settings settings = with_defaults(given, {{"num_key_value_heads", 8},
                                                  {"max_position_embeddings", 8192},
                                                  {"rms_norm_eps", 1e-5},
                                                  {"pad_token_id", 0},
                                                  {"mamba_d_ssm", 1024}});
  Config config = llama_shape(settings);
  add_rope(settings, config);
  read_attention_bias(settings, config);
  config.attention.key_scale = settings.get("key_multiplier", 1.0);
  config.attention.multipliers = {settings.get("attention_in_multiplier", 1.0),
                                  settings.get("attention_out_multiplier", 1.0)};

  MambaConfig mamba =
      read_mamba(settings, config, settings.size("mamba_d_ssm", settings.size("mamba_expand", 2) * config.hidden));
  mamba.norm_groups = settings.get("mamba_rms_norm", false) ? mamba.heads.key : 0;
  mamba.gates_after_norm = settings.get("mamba_norm_before_gate", true);
  mamba.out_bias = settings.get("projectors_bias", false);
  mamba.multipliers = {settings.get("ssm_in_multiplier", 1.0), settings.get("ssm_out_multiplier", 1.0)};
  mamba.section_scales = read_factors(settings, "ssm_multipliers", 5);
  config.mamba = std::move(mamba);
  for (BlockParts& parts : config.parts) parts.recurrent = true;

  const std::vector<double> of_mlp = read_factors(settings, "mlp_multipliers", 2);
  config.mlp.gate_scale = of_mlp[0];
  config.mlp.output_scale = of_mlp[1];
  config.mlp.bias_setting = "mlp_bias";
  config.mlp.bias = settings.get(config.mlp.bias_setting, false);
  config.mlp.in = {"feed_forward.gate_proj", "feed_forward.up_proj"};
  config.mlp.out = "feed_forward.down_proj";
  config.embedding_scale = settings.get("embedding_multiplier", 1.0);
  config.logit_scale = settings.get("lm_head_multiplier", 1.0);
  config.names.mlp_norm = "pre_ff_layernorm";
  config.names.final_norm = "model.final_layernorm";
  config.names.unadaptable = {".out_proj"};
  config.exports = {{.name = "falcon-h1"}, VllmLora::kNone};
  return config;
}

}  // namespace graft::model::families
