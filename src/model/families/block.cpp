#include "model/families/block.h"

#include "model/mixers/attention.h"
#include "model/mixers/delta_rule.h"
#include "model/mixers/experts.h"
#include "model/mixers/latent_attention.h"
#include "model/mixers/mamba.h"
#include "model/mixers/parallel.h"
#include "model/mixers/short_convolution.h"

namespace graft::model::families {
namespace {

AnyMixer load_attention(BlockLoader& block) {
  const Config& config = block.config();
  const AttentionConfig attention = config.attention_of(block.index());
  if (config.latent_attention) return LatentAttention(block, attention, *config.latent_attention);
  return Attention(block, attention);
}

AnyMixer load_recurrent(BlockLoader& block) {
  const Config& config = block.config();
  if (config.delta_rule) return DeltaRule(block, *config.delta_rule);
  if (config.mamba) return Mamba(block, *config.mamba);
  TORCH_INTERNAL_ASSERT(config.short_convolution);
  return ShortConvolution(block, *config.short_convolution);
}

AnyMixer load_token_mixer(BlockLoader& block, BlockParts parts) {
  const Config& config = block.config();
  if (!parts.recurrent) return load_attention(block);
  if (!parts.attention || !config.mamba) return load_recurrent(block);
  return ParallelMixers({load_recurrent(block), config.mamba->multipliers},
                        {load_attention(block), config.attention.multipliers});
}

// Each of the two has its own norm on the input, so the stage has none.
AnyMixer load_experts_beside_mlp(BlockLoader& block) {
  const Config& config = block.config();
  return ParallelMixers({.mixer = Experts(block, config.mixture),
                         .output_norm = block.whole_norm(config.mixture.output_norm, config.norm)},
                        {.mixer = Mlp(block, config.mlp_of(block.index())),
                         .norm = block.replicated_norm(config.names.mlp_norm, config.hidden, config.norm),
                         .output_norm = block.whole_norm(config.mixture.mlp_output_norm, config.norm)});
}

}  // namespace

void load_transformer_block(BlockLoader& block) {
  const Config& config = block.config();
  const ModuleNames& names = config.names;
  const BlockParts parts = config.parts.at(block.index());
  if (parts.attention || parts.recurrent)
    block.add_stage(names.attention_norm, load_token_mixer(block, parts), names.attention_output_norm);
  if (parts.mlp && parts.experts) {
    block.add_stage("", load_experts_beside_mlp(block), names.mlp_output_norm);
  } else if (parts.experts) {
    block.add_stage(names.mlp_norm, Experts(block, config.mixture), names.mlp_output_norm);
  } else if (parts.mlp) {
    block.add_stage(names.mlp_norm, Mlp(block, config.mlp_of(block.index())), names.mlp_output_norm);
  }
}

}  // namespace graft::model::families
