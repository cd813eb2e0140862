// Qwen2, which has biases on Q, K and V, and Qwen3, which normalises each head of Q and K instead.
// Each has a version with a vision tower, and Qwen3 has a mixture of experts.
#include "model/families/mixtures.h"
#include "model/families/multimodal.h"

namespace graft::model::families {
namespace {

Config qwen_shape(const Settings& given) {
  const Settings settings =
      with_defaults(given, {{"num_key_value_heads", 32}, {"max_position_embeddings", 32768}, {"sliding_window", 4096}});
  Config config = llama_shape(settings);
  add_rope(settings, config);
  const auto first = settings.get<int64_t>("max_window_layers", 28);
  read_windows(settings, config, settings.get("use_sliding_window", false) ? settings.size("sliding_window", 0) : 0,
               [&](int64_t block) { return block >= first; });
  return config;
}

}  // namespace

Config qwen2(const Settings& settings) {
  Config config = qwen_shape(settings);
  config.attention.qkv_bias = true;
  config.exports.llama_cpp = {.name = "qwen2", .takes_head_size = false};
  return config;
}

Config qwen3(const Settings& settings) {
  Config config = qwen_shape(with_defaults(settings, {{"head_dim", 128}}));
  read_attention_bias(settings, config);
  add_head_norms(config);
  config.exports.llama_cpp = {.name = "qwen3"};
  return config;
}

Config qwen3_moe(const Settings& given) {
  const Settings settings = with_defaults(given, {{"intermediate_size", 6144},
                                                  {"moe_intermediate_size", 768},
                                                  {"num_key_value_heads", 4},
                                                  {"num_experts", 128},
                                                  {"num_experts_per_tok", 8},
                                                  {"sliding_window", 4096}});
  Config config = qwen_shape(settings);
  // In this class, either every block has the window or none has.
  std::ranges::fill(config.windows, settings.get("use_sliding_window", false) ? settings.size("sliding_window", 0) : 0);
  read_attention_bias(settings, config);
  add_head_norms(config);
  add_experts(settings, config, "mlp.", "moe_intermediate_size");
  read_load_balancing(settings, config);
  adapt_experts_as_modules(config);
  config.mixture.router.normalizes = settings.get("norm_topk_prob", false);
  const Json listed = settings.json().value("mlp_only_layers", Json());
  settings.require(listed.is_null() || listed.is_array(), "mlp_only_layers", "a list of layers");
  keep_dense(config, [&, step = settings.size("decoder_sparse_step", 1)](int64_t block) {
    return (block + 1) % step != 0 || std::ranges::count(listed, Json(block)) > 0;
  });
  config.exports.llama_cpp = {.name = "qwen3moe"};
  return config;
}

// Qwen2-VL and Qwen2.5-VL. Their published configs have the text model's settings at the top level.
Config qwen2_vl(const Settings& settings) {
  const Json defaults = {
      {"num_key_value_heads", 8}, {"rms_norm_eps", 1e-5}, {"rope_theta", 1e6}, {"max_window_layers", 80}};
  const Settings text = with_defaults(text_settings(settings, /*usually_tied=*/false), defaults);
  Config config = qwen2(text);
  // Older versions of transformers saved the tying only among the text model's settings.
  if (settings.has("text_config")) config.tied_head |= settings.nested("text_config").get("tie_word_embeddings", false);
  nest_text_tower(config, {"model.", "lm_head", {"visual."}});
  config.exports.llama_cpp.name = "qwen2vl";
  config.exports.llama_cpp.rope_axes = rope_axes(text, {16, 24, 24});
  return config;
}

Config qwen3_vl(const Settings& settings) {
  const Json defaults = {{"rope_theta", 5e5}, {"max_position_embeddings", 128000}};
  const Settings text = with_defaults(text_settings(settings, /*usually_tied=*/false), defaults);
  Config config = qwen3(text);
  std::ranges::fill(config.windows, 0);  // This class has no sliding window.
  nest_text_tower(config, {"model.language_model.", "lm_head", {"model.visual."}});
  LlamaCppGraph& graph = config.exports.llama_cpp;
  graph.name = "qwen3vl";
  graph.rope_axes = rope_axes(text, {24, 20, 20});
  // An image's features join this many of the first blocks.
  const Json vision = settings.has("vision_config") ? settings.nested("vision_config").json() : Json::object();
  graph.sizes["n_deepstack_layers"] = std::ssize(vision.value("deepstack_visual_indexes", Json::array({8, 16, 24})));
  return config;
}

}  // namespace graft::model::families
