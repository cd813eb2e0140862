// GPT-2, and GPT-BigCode (StarCoder). They have learned positions, LayerNorm and biases.
#include "model/families/common.h"

namespace graft::model::families {
namespace {

Config gpt_shape(const Settings& given, const char* llama_cpp_name) {
  const Settings settings = with_defaults(given, {{"activation_function", "gelu_new"}});
  if (settings.get("add_cross_attention", false)) settings.refuse("add_cross_attention");
  Config config;
  config.vocabulary = settings.size("vocab_size");
  config.hidden = settings.size("n_embd");
  config.mlp = {.intermediate = settings.size("n_inner", 4 * config.hidden),
                .nonlinearity = read_nonlinearity(settings, "activation_function"),
                .bias = true,
                .in = {"mlp.c_fc"},
                .out = "mlp.c_proj"};
  config.blocks = read_depth(settings, "n_layer");
  config.max_positions = settings.size("n_positions", 1024);
  const int64_t heads = settings.size("n_head");
  settings.require(config.hidden % heads == 0, "n_head", "a divisor of n_embd");
  config.attention = {.heads = {heads, heads, config.hidden / heads},
                      .scale = settings.get("scale_attn_weights", true) ? inverse_root(config.hidden / heads) : 1,
                      .qkv_bias = true,
                      .out_bias = true,
                      .qkv = {"attn.c_attn"},
                      .out = "attn.c_proj"};
  config.windows.resize(config.blocks);
  config.parts.resize(config.blocks);
  config.norm = {kernels::NormKind::kLayer, settings.get("layer_norm_epsilon", 1e-5)};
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
                  .mlp_norm = "ln_2"};
  config.load_block = load_transformer_block;
  config.exports.llama_cpp = {
      .name = llama_cpp_name, .nonlinearity = kernels::Nonlinearity::kGeluTanh, .takes_biases = true};
  return config;
}

}  // namespace

Config gpt2(const Settings& settings) {
  Config config = gpt_shape(settings, "gpt2");
  if (settings.get("scale_attn_by_inverse_layer_idx", false))
    config.vary_attention = [](int64_t block, AttentionConfig& own) { own.scale /= static_cast<double>(block + 1); };
  config.transposed_weights = true;
  config.exports.vllm = VllmLora::kNone;
  return config;
}

Config gpt_bigcode(const Settings& settings) {
  Config config = gpt_shape(settings, "starcoder");
  const bool multi_query = settings.get("multi_query", true);
  config.attention.qkv_alternate_by_head = !multi_query;
  if (multi_query) config.attention.heads.key_value = 1;
  return config;
}

}  // namespace graft::model::families
