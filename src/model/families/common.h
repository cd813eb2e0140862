// What the families' files share. A key that config.json leaves out has the default of transformers' class for that
// family.
#pragma once

#include <cmath>

#include "model/families/block.h"

namespace graft::model::families {

Config deepseek_v2(const Settings& given);
Config deepseek_v3(const Settings& given);
Config falcon_h1(const Settings& given);
Config gemma2(const Settings& given);
Config gemma3(const Settings& settings);
Config gemma3_text(const Settings& given);
Config gemma4(const Settings& settings);
Config gemma4_text(const Settings& given);
Config gemma4_unified(const Settings& settings);
Config gemma4_unified_text(const Settings& settings);
Config glm4(const Settings& given);
Config glm4_moe(const Settings& given);
Config glm4_moe_lite(const Settings& given);
Config gpt2(const Settings& settings);
Config gpt_bigcode(const Settings& settings);
Config gpt_oss(const Settings& given);
Config granite(const Settings& settings);
Config granitemoehybrid(const Settings& given);
Config lfm2(const Settings& given);
Config lfm2_moe(const Settings& given);
Config lfm2_vl(const Settings& settings);
Config llama(const Settings& settings);
Config ministral3(const Settings& given);
Config mistral(const Settings& given);
Config mistral3(const Settings& settings);
Config mistral4(const Settings& given);
Config mixtral(const Settings& given);
Config muse_glimmer(const Settings& outer);
Config nemotron_h(const Settings& given);
Config olmo3(const Settings& given);
Config phi3(const Settings& given);
Config qwen2(const Settings& settings);
Config qwen2_vl(const Settings& settings);
Config qwen3(const Settings& settings);
Config qwen3_5(const Settings& settings);
Config qwen3_5_moe(const Settings& settings);
Config qwen3_5_moe_text(const Settings& given);
Config qwen3_5_text(const Settings& given);
Config qwen3_moe(const Settings& given);
Config qwen3_vl(const Settings& settings);
Config smollm3(const Settings& given);

// A key that is there but null keeps its null, which for a window or a cap means none.
Settings with_defaults(const Settings& settings, Json defaults);

// What the families that descend from Llama have in common, apart from their RoPE.
Config llama_shape(const Settings& given, const char* activation_key = "hidden_act");

// What the generations of Gemma have in common. Unless layer_types says otherwise, every `period`th block sees the
// whole row.
Config gemma_shape(const Settings& given, int64_t period);

// What other families have taken from DeepSeek: its attention, and its dense first blocks, experts and shared expert.
// The router is left as a plain softmax.
void add_latent_attention(const Settings& settings, Config& config);
void add_deepseek_experts(const Settings& settings, Config& config);

// Reads the mamba_* keys that Granite 4 and Falcon-H1 have in common. `width` is that of all the heads together.
MambaConfig read_mamba(const Settings& settings, const Config& config, int64_t width);

// Gives the attention a RoPE on the whole of each head, and lengthens the context by its factor.
void add_rope(const Settings& settings, Config& config);
// Gives the blocks with a window one RoPE, and the others another. The two bases are the defaults.
void add_ropes_by_layer_type(const Settings& settings, Config& config, double full_base, double windowed_base);
Rope whole_head_rope(const Settings& parameters, const Config& config);
void lengthen_context(Config& config);

kernels::Nonlinearity read_nonlinearity(const Settings& settings, const std::string& key);
// The layers must all have the same settings, apart from their type.
int64_t read_depth(const Settings& settings, const std::string& key);
void read_attention_bias(const Settings& settings, Config& config);
// Returns whether layer_types gives each block this type, rather than full_attention. Without that key, `usually` says.
std::vector<bool> blocks_of_type(const Settings& settings, int64_t blocks, const std::string& type,
                                 const std::function<bool(int64_t block)>& usually);
// Gives `window` to the blocks that layer_types calls sliding. Without that key, `slides` says which they are.
void read_windows(const Settings& settings, Config& config, int64_t window,
                  const std::function<bool(int64_t block)>& slides);
// Gives these blocks the model's recurrent mixer in place of attention.
void make_recurrent(Config& config, const std::vector<bool>& is_recurrent);
int64_t read_taps(const Settings& settings, const std::string& key, int64_t usual);
void add_head_norms(Config& config);

inline double inverse_root(int64_t value) { return 1 / std::sqrt(static_cast<double>(value)); }

}  // namespace graft::model::families
