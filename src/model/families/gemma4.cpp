// Gemma 4. It has Gemma 3's block, with larger heads in the blocks that see the whole row. Its small models add
// per-layer inputs, and their last blocks borrow their keys and values from earlier ones.
#include <charconv>

#include "model/families/mixtures.h"
#include "model/families/multimodal.h"
#include "model/mixers/per_layer_inputs.h"

namespace graft::model::families {
namespace {

using Sharing = AttentionConfig::Sharing;

void load_block(BlockLoader& block) {
  const std::optional<PerLayerInputConfig>& inputs = block.config().per_layer_inputs;
  if (inputs && block.index() == 0) {
    BlockLoader body = block.outside_blocks();
    body.add_stage("", PerLayerEmbedding(body, *inputs));
  }
  load_transformer_block(block);
  if (inputs) block.add_stage("", PerLayerGate(block, *inputs), inputs->output_norm);
  block.scale_result(block.config().names.block_scale);
}

// Returns what per_layer_config changes in the blocks without a window. It must be the same in each, and nothing in the
// others.
Settings changes_in_full_blocks(const Settings& settings, const Config& config) {
  const Settings listed = settings.has("per_layer_config") ? settings.nested("per_layer_config")
                                                           : Settings(Json::object(), settings.place());
  std::vector<Json> changes(config.blocks, Json::object());
  for (const auto& entry : listed.json().items()) {
    const std::string& key = entry.key();
    int64_t block = -1;
    std::from_chars(key.data(), key.data() + key.size(), block);
    settings.require(block >= 0 && block < config.blocks, "per_layer_config", "keyed by the numbers of layers");
    changes[block] = listed.nested(key).json();
  }
  const Json& of_full = changes.back();
  bool is_supported = of_full.size() == of_full.count("head_dim") + of_full.count("num_key_value_heads");
  for (int64_t block = 0; block < config.blocks; ++block)
    is_supported &= config.windows[block] == 0 ? changes[block] == of_full : changes[block].empty();
  if (!is_supported)
    settings.refuse("per_layer_config", "only one head_dim and num_key_value_heads for all full_attention layers is");
  return {of_full, listed.place()};
}

kernels::Heads heads_of_full_blocks(const Settings& settings, const Config& config) {
  kernels::Heads heads = config.attention.heads;
  if (settings.json().contains("per_layer_config")) {
    const Settings changes = changes_in_full_blocks(settings, config);
    heads = {heads.query, changes.size("num_key_value_heads", heads.key_value), changes.size("head_dim", heads.size)};
  } else {
    heads.size = settings.size("global_head_dim", 512);
    if (settings.get("attention_k_eq_v", false))
      heads.key_value = settings.size("num_global_key_value_heads", heads.key_value);
  }
  settings.require(heads.query % heads.key_value == 0, "num_attention_heads",
                   "a multiple of the full_attention layers' key-value heads");
  return heads;
}

Rope rope_of(const Settings& settings, const std::string& layer_type, int64_t head_size, int64_t max_positions) {
  const Json usual = {
      {"sliding_attention", {{"rope_theta", 1e4}}},
      {"full_attention", {{"rope_type", "proportional"}, {"partial_rotary_factor", 0.25}, {"rope_theta", 1e6}}}};
  const Settings by_type =
      settings.has("rope_parameters") ? settings.nested("rope_parameters") : Settings(usual, settings.place());
  by_type.require(by_type.has(layer_type), layer_type, "the settings of those layers' RoPE");
  const Settings parameters =
      rope_parameters({{{"rope_parameters", by_type.json()[layer_type]}}, by_type.place()}, 1e4);
  Rope rope = read_rope(parameters, head_size, max_positions);
  if (rope.size != head_size) parameters.refuse("partial_rotary_factor", "it needs rope_type = proportional");
  return rope;
}

// Each of the last blocks borrows from the last block of its type that has keys and values of its own.
std::vector<Sharing> read_sharing(const Settings& settings, const Config& config) {
  const auto borrowers = settings.get<int64_t>("num_kv_shared_layers", 0);
  settings.require(borrowers >= 0 && borrowers < config.blocks, "num_kv_shared_layers", "less than num_hidden_layers");
  const int64_t first = config.blocks - borrowers;
  std::vector<Sharing> sharing(config.blocks, Sharing::kNone);
  for (int64_t block = first; block < config.blocks; ++block) {
    int64_t lender = first - 1;
    while (lender >= 0 && config.windows[lender] != config.windows[block]) --lender;
    settings.require(lender >= 0, "num_kv_shared_layers", "small enough to leave a layer of each type before them");
    sharing[lender] = Sharing::kLends;
    sharing[block] = Sharing::kBorrows;
  }
  return sharing;
}

void read_attention(const Settings& settings, Config& config, const std::vector<Sharing>& sharing) {
  add_head_norms(config);
  AttentionConfig& full = config.attention;
  full.scale = 1;
  full.normalizes_values = true;
  AttentionConfig windowed = full;
  windowed.window = settings.size("sliding_window");
  windowed.shared_name = "sliding_attention";
  windowed.rope = rope_of(settings, windowed.shared_name, windowed.heads.size, config.max_positions);
  full.heads = heads_of_full_blocks(settings, config);
  full.shared_name = "full_attention";
  full.rope = rope_of(settings, full.shared_name, full.heads.size, config.max_positions);
  full.values_from_keys = settings.get("attention_k_eq_v", false);
  if (full.values_from_keys) full.qkv.pop_back();
  config.vary_attention = [windowed, sharing](int64_t block, AttentionConfig& own) {
    if (own.window > 0) own = windowed;
    own.sharing = sharing[block];
    if (own.sharing != Sharing::kBorrows) return;
    own.qkv.resize(1);
    own.key_norm.clear();
  };
}

// As in 26B-A4B.
void add_experts_beside_mlp(const Settings& settings, Config& config) {
  Json renamed = settings.json();
  renamed["num_experts_per_tok"] = settings.size("top_k_experts");
  add_experts({std::move(renamed), settings.place()}, config, "", "moe_intermediate_size");
  keep_in_stacks(config);
  for (BlockParts& parts : config.parts) parts.mlp = true;
  MixtureConfig& mixture = config.mixture;
  mixture.router = {.is_module = true,
                    .name = "router.proj",
                    .input_gain = "router.scale",
                    .expert_scales = "router.per_expert_scale"};
  mixture.input_norm = "pre_feedforward_layernorm_2";
  mixture.output_norm = "post_feedforward_layernorm_2";
  mixture.mlp_output_norm = "post_feedforward_layernorm_1";
}

// Published checkpoints still hold the modules for K and V of the blocks that borrow.
void carry_unused_modules(Config& config) {
  for (int64_t block = 0; block < config.blocks; ++block) {
    if (config.attention_of(block).sharing != Sharing::kBorrows) continue;
    for (const char* start : {"k_", "v_"})
      config.names.carried.push_back(fmt::format("{}.{}.self_attn.{}", config.names.blocks, block, start));
  }
}

Config with_towers(Config config) {
  config.names.carried.clear();
  nest_text_tower(config, {"model.language_model.",
                           "lm_head",
                           {"model.vision_tower.", "model.audio_tower.", "model.embed_vision.", "model.embed_audio.",
                            "model.vision_embedder."}});
  carry_unused_modules(config);
  return config;
}

}  // namespace

Config gemma4_text(const Settings& given) {
  const Settings settings = with_defaults(given, {{"max_position_embeddings", 131072}, {"sliding_window", 512}});
  // "vision" affects only an image's tokens.
  if (settings.get<std::string>("use_bidirectional_attention", "vision") != "vision")
    settings.refuse("use_bidirectional_attention");
  Json common = settings.json();
  common.erase("use_bidirectional_attention");
  common.erase("per_layer_config");
  Config config = gemma_shape({common, settings.place()}, 6);
  config.norm.counts_from_one = false;
  config.windows.back() = 0;  // transformers makes it so, whatever layer_types says.
  const std::vector<Sharing> sharing = read_sharing(settings, config);
  read_attention(settings, config, sharing);
  if (settings.get("use_double_wide_mlp", false) && sharing.back() == Sharing::kBorrows) {
    config.mlp.intermediate *= 2;
    config.vary_mlp = [sharing](int64_t block, MlpConfig& own) {
      if (sharing[block] != Sharing::kBorrows) own.intermediate /= 2;
    };
  }
  if (settings.get<int64_t>("hidden_size_per_layer_input", 256) != 0) {
    config.per_layer_inputs = {.width = settings.size("hidden_size_per_layer_input", 256),
                               .vocabulary = settings.size("vocab_size_per_layer_input", 262144),
                               .table = "embed_tokens_per_layer",
                               .projection = "per_layer_model_projection",
                               .projection_norm = "per_layer_projection_norm",
                               .gate = "per_layer_input_gate",
                               .out = "per_layer_projection",
                               .output_norm = "post_per_layer_input_norm"};
    settings.require(config.per_layer_inputs->vocabulary >= config.vocabulary, "vocab_size_per_layer_input",
                     "at least vocab_size");
  }
  if (settings.get("enable_moe_block", false)) add_experts_beside_mlp(settings, config);
  config.names.block_scale = "layer_scalar";
  config.load_block = load_block;
  carry_unused_modules(config);
  LlamaCppGraph& graph = config.exports.llama_cpp;
  graph.name = "gemma4";
  graph.takes_rope_tables = true;
  graph.scales_scores = false;
  graph.fused_mlp = LlamaCppGraph::FusedMlp::kHoldsAsGateUp;
  config.exports.vllm = VllmLora::kNone;
  return config;
}

Config gemma4(const Settings& settings) {
  return with_towers(gemma4_text(text_settings(settings, /*usually_tied=*/true)));
}

// The 12B model's class, which has neither per-layer inputs nor experts.
Config gemma4_unified_text(const Settings& settings) {
  Json json = with_defaults(settings, {{"max_position_embeddings", 262144}, {"sliding_window", 1024}}).json();
  json["hidden_size_per_layer_input"] = 0;
  json["enable_moe_block"] = false;
  return gemma4_text({std::move(json), settings.place()});
}

Config gemma4_unified(const Settings& settings) {
  return with_towers(gemma4_unified_text(text_settings(settings, /*usually_tied=*/true)));
}

}  // namespace graft::model::families
