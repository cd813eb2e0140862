// Liquid's LFM2 and LFM2.5. Most blocks have a gated short convolution in place of attention.
#include "model/families/mixtures.h"
#include "model/families/multimodal.h"

namespace graft::model::families {
namespace {

int64_t mlp_width(const Settings& settings) {
  const int64_t stated = settings.size("block_ff_dim", settings.size("intermediate_size"));
  if (!settings.get("block_auto_adjust_ff_dim", true)) return stated;
  const int64_t two_thirds = 2 * stated / 3;
  if (!settings.has("block_ffn_dim_multiplier")) return two_thirds;
  const double width = settings.get<double>("block_ffn_dim_multiplier") * static_cast<double>(two_thirds);
  settings.require(width >= 1 && width < 1 << 30, "block_ffn_dim_multiplier", "a factor that gives a positive size");
  return kernels::round_up(static_cast<int64_t>(width), settings.size("block_multiple_of", 256));
}

}  // namespace

Config lfm2(const Settings& given) {
  const Settings settings = with_defaults(given, {{"intermediate_size", 12288},
                                                  {"num_key_value_heads", 8},
                                                  {"max_position_embeddings", 128000},
                                                  {"rope_theta", 1e6},
                                                  {"pad_token_id", 0},
                                                  {"tie_word_embeddings", true},
                                                  {"block_ffn_dim_multiplier", 1.0}});
  if (settings.get("conv_bias", false)) settings.refuse("conv_bias");
  Config config = llama_shape(settings);
  add_rope(settings, config);
  config.norm.epsilon = settings.get("norm_eps", 1e-5);
  config.tied_head = settings.get("tie_embedding", config.tied_head);
  config.dropout.attention = 0;  // This class never reads attention_dropout.
  config.attention.out = "self_attn.out_proj";
  config.attention.query_norm = "self_attn.q_layernorm";
  config.attention.key_norm = "self_attn.k_layernorm";
  config.mlp = {.intermediate = mlp_width(settings),
                .gated = true,
                .in = {"feed_forward.w1", "feed_forward.w3"},
                .out = "feed_forward.w2"};
  config.short_convolution = {.taps = read_taps(settings, "conv_L_cache", 3),
                              .in = "conv.in_proj",
                              .out = "conv.out_proj",
                              .convolution = "conv.conv.weight"};
  const Json attending = settings.json().value("full_attn_idxs", Json());
  settings.require(attending.is_null() || attending.is_array(), "full_attn_idxs", "a list of layers");
  make_recurrent(config, blocks_of_type(settings, config.blocks, "conv", [&](int64_t block) {
                   return attending.is_array() && std::ranges::count(attending, Json(block)) == 0;
                 }));
  config.names.attention_norm = "operator_norm";
  config.names.mlp_norm = "ffn_norm";
  config.names.final_norm = "model.embedding_norm";
  config.exports = {{.name = "lfm2", .final_norm = "token_embd_norm"}, VllmLora::kNone};
  return config;
}

Config lfm2_moe(const Settings& given) {
  Json json = with_defaults(given, {{"intermediate_size", 7168},
                                    {"moe_intermediate_size", 1792},
                                    {"num_experts", 32},
                                    {"num_experts_per_tok", 4}})
                  .json();
  json["block_auto_adjust_ff_dim"] = false;
  const Settings settings(std::move(json), given.place());
  Config config = lfm2(settings);
  add_experts(settings, config, "feed_forward.", "moe_intermediate_size");
  keep_dense(config, [dense = settings.get<int64_t>("num_dense_layers", 2)](int64_t block) { return block < dense; });
  MixtureConfig& mixture = config.mixture;
  mixture.expert.in = {"w1", "w3"};
  mixture.expert.out = "w2";
  RouterConfig& router = mixture.router;
  router.scores = RouterConfig::Scores::kSigmoid;
  router.normalizes = settings.get("norm_topk_prob", true);
  router.epsilon = 1e-6;
  router.scale = settings.get("routed_scaling_factor", 1.0);
  if (settings.get("use_expert_bias", true)) router.choice_bias = "feed_forward.expert_bias";
  config.exports.llama_cpp.name = "lfm2moe";
  config.exports.llama_cpp.takes_dense_blocks = true;
  return config;
}

Config lfm2_vl(const Settings& settings) {
  const Settings text = text_settings(settings, /*usually_tied=*/true);
  if (text.get<std::string>("model_type", "lfm2") != "lfm2") text.refuse("model_type", "lfm2 is");
  Config config = lfm2(text);
  config.tied_head = settings.get("tie_embedding", settings.get("tie_word_embeddings", true));
  nest_text_tower(config,
                  {"model.language_model.", "lm_head", {"model.vision_tower.", "model.multi_modal_projector."}});
  return config;
}

}  // namespace graft::model::families
