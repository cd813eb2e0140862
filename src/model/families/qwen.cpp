// Qwen2, which has biases on Q, K and V, and Qwen3, which normalises each head of Q and K instead.
#include "model/families/common.h"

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

}  // namespace graft::model::families
