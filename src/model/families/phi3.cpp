// Phi-3 and Phi-4: Llama with fused projections, and perhaps with longrope on a part of each head.
#include "model/families/common.h"

namespace graft::model::families {

Config phi3(const Settings& given) {
  const Settings settings = with_defaults(given, {{"max_position_embeddings", 4096},
                                                  {"original_max_position_embeddings", 4096},
                                                  {"rms_norm_eps", 1e-5},
                                                  {"pad_token_id", 32000}});
  Config config = llama_shape(settings);
  const Settings parameters = rope_parameters(settings, 10000);
  Json renamed = parameters.json();
  if (renamed["rope_type"] == "su" || renamed["rope_type"] == "yarn") renamed["rope_type"] = "longrope";
  config.attention.rope = read_rope({renamed, parameters.place()}, config.attention.heads.size, config.max_positions);
  lengthen_context(config);
  std::ranges::fill(config.windows, settings.size("sliding_window", 0));
  config.dropout.hidden = settings.probability("resid_pdrop", 0);  // transformers never applies embd_pdrop.
  config.attention.qkv = {"self_attn.qkv_proj"};
  config.mlp.in = {"mlp.gate_up_proj"};
  config.exports = {{.name = "phi3", .takes_rope_tables = true, .takes_head_size = false, .takes_partial_rope = true},
                    VllmLora::kBlocksAndTables};
  return config;
}

}  // namespace graft::model::families
