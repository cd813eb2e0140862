// IBM's Granite, which is Llama with four multipliers, and Granite 4, most of whose blocks may have Mamba-2.
#include "model/families/mixtures.h"

namespace graft::model::families {
namespace {

void read_granite_multipliers(const Settings& settings, Config& config) {
  config.attention.scale = settings.get("attention_multiplier", 1.0);
  config.embedding_scale = settings.get("embedding_multiplier", 1.0);
  config.residual_scale = settings.get("residual_multiplier", 1.0);
  config.logit_scale = 1 / settings.get("logits_scaling", 1.0);
  settings.require(std::isfinite(config.logit_scale), "logits_scaling", "other than 0");
  config.exports.llama_cpp.takes_multipliers = true;
}

// Without experts, the shared one is the block's MLP. transformers never records this family's router logits, so there
// is no load balancing.
void add_granite_mlps(const Settings& settings, Config& config) {
  config.mlp.intermediate = settings.size("shared_intermediate_size", 1024);
  config.mlp.in = {"shared_mlp.input_linear"};
  config.mlp.out = "shared_mlp.output_linear";
  if (settings.get<int64_t>("num_local_experts", 0) == 0) return;
  add_experts(settings, config, "block_sparse_moe.", "intermediate_size");
  MixtureConfig& mixture = config.mixture;
  mixture.router.name = "block_sparse_moe.router.layer";
  mixture.stacks = {"block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"};
  mixture.shared = config.mlp;
  keep_in_stacks(config);
  config.names.loaded_parts = {{".router.layer", ".router"},
                               {mixture.stacks.in, "block_sparse_moe.experts.gate_up_proj"},
                               {mixture.stacks.out, "block_sparse_moe.experts.down_proj"}};
}

}  // namespace

Config granite(const Settings& settings) {
  Config config = llama(settings);
  read_granite_multipliers(settings, config);
  config.exports.llama_cpp.name = "granite";
  return config;
}

Config granitemoehybrid(const Settings& given) {
  const Settings settings = with_defaults(given, {{"num_local_experts", 8}, {"num_experts_per_tok", 2}});
  Config config = llama_shape(settings);
  if (settings.get<std::string>("position_embedding_type", "") == "rope") add_rope(settings, config);
  read_attention_bias(settings, config);
  config.exports = {{.name = "granitehybrid",
                     .rotates_adjacent_pairs = true,
                     .takes_biases = true,
                     .fused_mlp = LlamaCppGraph::FusedMlp::kSplits},
                    VllmLora::kNone};
  read_granite_multipliers(settings, config);
  add_granite_mlps(settings, config);
  make_recurrent(config, blocks_of_type(settings, config.blocks, "linear_attention", [](int64_t) { return true; }));
  // A model with only attention still has these settings, but they needn't be valid.
  if (std::ranges::none_of(config.parts, &BlockParts::recurrent)) {
    config.exports.llama_cpp.name = config.mixture.experts > 0 ? "granitemoe" : "granite";
    if (!config.attention.rope) config.exports.llama_cpp.name.clear();
    return config;
  }
  config.mamba = read_mamba(settings, config, settings.size("mamba_expand", 2) * config.hidden);
  config.mamba->norm_groups = 1;
  config.mamba->out_bias = config.mamba->in_bias;
  return config;
}

}  // namespace graft::model::families
